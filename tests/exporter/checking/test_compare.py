import io

import ml_dtypes
import numpy as np
import pytest

from exporter.checking.compare import Expectation, compare
from exporter.checking.tolerance import Evidence

NAN, INF = np.nan, np.inf


def f32(*values):
    return np.array(values, np.float32)


def evidence(eager, reference=None, perturbed=()):
    found = Evidence(eager, eager.dtype.name)
    if reference is not None:
        found.add_reference(reference)
    for values in perturbed:
        found.add_perturbed(values)
    return found.expectation(call_scale=1.0)


@pytest.mark.parametrize(
    ("actual", "expected", "verdict"),
    [
        (f32(NAN, INF, -INF, 0), f32(NAN, INF, -INF, -0.0), "pass"),
        (f32(1), f32(NAN), "wrong"),
        (f32(NAN), f32(1), "wrong"),
        (f32(-INF), f32(INF), "wrong"),
        (f32(3e38), f32(INF), "wrong"),
        (f32(1e-30), f32(2e-30), "wrong"),
        (f32(0), f32(1e-40), "pass"),
        (f32(), f32(), "pass"),
        (f32(1, 1), f32(1), "wrong"),
        (np.array(2**62 + 1), np.array(2**62), "wrong"),
        (np.array([True, False]), np.array([True, True]), "wrong"),
        (np.array([1 + 2j], np.complex64), np.array([1 - 2j], np.complex64), "wrong"),
        (f32([1, 2]), np.array([1 + 2j], np.complex64), "pass"),
        (f32(1, 2), np.array(1 + 2j, np.complex64), "pass"),
        (np.array(1.0078125, ml_dtypes.bfloat16), np.array(1, ml_dtypes.bfloat16), "pass"),
        (np.array(1.0625, ml_dtypes.bfloat16), np.array(1, ml_dtypes.bfloat16), "wrong"),
        (f32(0.1).astype(np.float64), np.array([0.1]), "wrong"),
    ],
)
def test_against_eager_alone(actual, expected, verdict):
    assert compare(actual, evidence(expected)).verdict == verdict


def test_names_the_worst_element():
    found = compare(f32([1, 2.5], [3, 5]), Expectation(f32([1, 2], [3, 4]), absolute=0.25))
    assert (found.error, found.limit) == (1, 0.25)
    assert found.detail == "2 of 4 elements differ; at [1, 1], 5.0 should be 4.0"


def test_a_mask_does_not_hide_the_values_beside_it():
    eager = f32(*[-3e38] * 9, 0.5, 0.25)
    actual = f32(*[-3e38] * 9, 0.5, 0.2501)
    assert compare(actual, evidence(eager, eager * np.float32(1 + 2**-23))).verdict == "wrong"


def test_a_jump_excuses_only_its_own_element():
    eager = np.arange(100, dtype=np.float32)
    jumped, other = eager.copy(), eager.copy()
    jumped[50] += 1
    other[60] += 1
    expectation = evidence(eager, jumped, [jumped])
    assert compare(jumped, expectation).verdict == "pass"
    assert compare(other, expectation).verdict == "wrong"


@pytest.mark.parametrize(("size", "verdict"), [(1000, "pass"), (3, "inconclusive")])
def test_a_large_jump_swamps_only_a_small_tensor(size, verdict):
    eager = np.linspace(1, 2, size, dtype=np.float32)
    jumped = eager.copy()
    jumped[0] = 0
    assert compare(jumped / 2 + eager / 2, evidence(eager, eager, [jumped])).verdict == verdict


def test_rows_of_very_different_sizes_share_the_largest_error():
    generator = np.random.default_rng(0)
    rows = np.where(np.arange(400) % 50, 1e-8, 1)[:, None]
    exact = generator.normal(size=(400, 300)) * rows
    eager, actual = ((exact + generator.normal(size=exact.shape) * rows * 1e-6).astype("f") for _ in range(2))
    expectation = evidence(eager, exact.astype("f"))
    assert compare(actual, expectation).verdict == "pass"
    actual[350, 7] += 1e-3
    assert compare(actual, expectation).detail.startswith("1 of 120000 elements differ; at [350, 7]")


def test_an_expectation_survives_a_file():
    eager = np.arange(4)
    stream = io.BytesIO()
    np.savez(stream, **evidence(eager, perturbed=[np.array([0, 1, 2, 9])]).to_arrays())
    stream.seek(0)
    expectation = Expectation.from_arrays(np.load(stream))
    verdicts = [
        compare(np.array(it), expectation).verdict for it in ([0, 1, 2, 3], [0, 1, 2, 4], [1, 1, 2, 3])
    ]
    assert verdicts == ["pass", "inconclusive", "wrong"]


@pytest.mark.parametrize(("noise", "verdict"), [(0.01, "pass"), (0.12, "inconclusive")])
def test_only_runs_that_round_decide_whether_noise_swamps_a_flip(noise, verdict):
    def moved(first, others):
        return np.array([1 + first, *[1 + others] * 99], np.float32)

    evidence = Evidence(moved(0, 0), "float32")
    evidence.add_perturbed(moved(0.12, 0.12), shifted=True)
    evidence.add_perturbed(moved(0.2, noise))
    assert compare(moved(0.2, 0), evidence.expectation()).verdict == verdict
