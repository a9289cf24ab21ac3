import itertools

import pytest

from conformance.generator import OPERATORS, Aim, Space, aimed_case, numbered_case
from conformance.generator.guide import SURVEYS, SYNONYMS, aim_of, survey_of
from conformance.generator.operators import EVERYDAY
from conformance.harness import oracle
from conformance.harness.features import features_of
from conformance.results import Verdict
from conformance.suites.fuzz.judging import prepare
from exporter.modules import operations
from exporter.modules.specifications import specification

ONNX = Space(format="onnx", synonyms=True)


def test_an_aim_depends_on_its_seed_and_number_alone():
    late = aim_of(5, 40, ONNX)
    assert [aim_of(5, number, ONNX) for number in range(41)][-1] == late != aim_of(6, 40, ONNX)
    assert aim_of(5, 10**9, ONNX).operators


def test_the_surveys_name_only_operators_that_exist():
    assert OPERATORS.keys() >= EVERYDAY
    for path in SURVEYS.iterdir():
        assert len(survey := survey_of(path.stem)) > 100 and survey.keys() <= OPERATORS.keys()


def test_rare_operators_and_everyday_pairs_are_aimed_at_early():
    aims, survey = [aim_of(0, number, ONNX) for number in range(1000)], survey_of("onnx")
    aimed = {
        feature
        for aim in aims[:300]
        for key in aim.operators
        if key in survey
        for feature in survey[key].features
    }
    rare = {feature for row in survey.values() for feature in row.features}
    assert len(aimed) > 0.9 * len(rare)
    links = (link for aim in aims for chain in aim.chains for link in itertools.pairwise(chain))
    pairs = {(survey[one[0]].last, first) for one, other in links for first in survey[other[0]].first}
    common = ["Relu", "Conv", "MaxPool", "Softmax", "Transpose", "Add", "Tanh", "Pad", "ReduceSum", "Concat"]
    assert set(itertools.product(common, common)) <= pairs


def test_a_chain_makes_the_targets_operators_adjacent():
    stages = (("nn.functional.relu",), ("nn.functional.max_pool2d",), ("tanh",))
    case = aimed_case("0", ONNX, Aim("plain", "forward", chains=(stages,), form="finite"))
    listed = operations("model.onnx", prepare(case).program_for("onnx").artifact.read("model.onnx"))
    assert [(each.name, each.after) for each in listed] == [
        ("Relu", ()),
        ("MaxPool", ("Relu",)),
        ("Tanh", ("MaxPool",)),
    ]


def test_some_examples_have_each_form():
    assert {numbered_case(0, number, ONNX).recipe.form for number in range(6)} == {
        "exact",
        "finite",
        "synonyms",
    }


def synonyms():
    """Each with the generator's operator that has it most often."""
    survey = survey_of(SYNONYMS)
    names = {name for row in survey.values() for name in row.features}
    names -= {name for row in survey_of("onnx").values() for name in row.features}
    return [(name, max(survey, key=lambda key: survey[key].features.get(name, 0))) for name in sorted(names)]


@pytest.mark.parametrize(("name", "key"), synonyms())
def test_a_synonym_gives_eagers_result(name, key):
    space = Space(dtypes=("float32", "int64"), max_operators=1, dynamic=False)
    cases = (
        prepare(aimed_case(str(seed), space, Aim("plain", operators=(key,), form="synonyms")))
        for seed in range(40)
    )
    case = next(each for each in cases if name in features_of(each.program_for("onnx").artifact))
    outcome = oracle.judge_on(case, "onnx")
    assert outcome.verdict is Verdict.PASS, outcome.detail


@pytest.mark.parametrize(
    ("format", "name", "attribute"),
    [
        ("onnx", "Conv", "group"),
        ("stablehlo", "stablehlo.sort", "is_stable"),
        ("tosa", "tosa.conv2d", "stride"),
    ],
)
def test_a_specification_lists_operators_and_attributes(format, name, attribute):
    attributes = specification(format)[name].attributes
    assert attribute in attributes and not {"inputs", "input", "X", "results"} & set(attributes)
