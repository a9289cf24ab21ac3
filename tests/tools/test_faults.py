"""Each fault must change the text of a small model, or moving the rule that it patches would disarm it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exporter
from conformance.jobs import Job
from tests.conformance.in_process import run_here
from tools.faults import FAULTS

X = torch.linspace(-1, 1, 6).reshape(2, 3)
IMAGE = torch.linspace(-1, 1, 32).reshape(1, 2, 4, 4)
INDICES = torch.tensor([0, 1, 0])

# For each fault, a model and its arguments.
MODELS = {
    "gelu-tanh-for-erf": (F.gelu, X),
    "layer-norm-epsilon": (nn.LayerNorm(3), X),
    "group-norm-epsilon-doubled": (nn.GroupNorm(1, 2), IMAGE),
    "batch-norm-momentum-fixed": (nn.BatchNorm1d(3, momentum=0.3), X),
    "variance-biased": (torch.var, X),
    "add-ignores-alpha": (lambda x: x.add(x, alpha=3), X),
    "addmm-ignores-beta": (lambda x: torch.addmm(x[:, 0], x, x.T, beta=2), X),
    "floor-division-truncates": (lambda x: x.div(3, rounding_mode="floor"), INDICES),
    "remainder-sign-of-dividend": (lambda x: x.remainder(x.exp()), X),
    "round-half-away": (torch.round, X),
    "argmax-last-on-ties": (lambda x: x.argmax(1), X),
    "tril-off-by-one": (torch.tril, X),
    "pad-ignores-value": (lambda x: F.pad(x, (1, 1), value=2), X),
    "index-put-overwrites": (lambda x, at: x.index_put((at,), x[0], accumulate=True), X, INDICES),
    "attention-not-causal": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), IMAGE),
    "average-pool-counts-padding": (nn.AvgPool2d(3, padding=1, count_include_pad=False), IMAGE),
    "matmul-in-bfloat16": (lambda x: x @ x.T, X),
    "log1p-as-log": (torch.log1p, X),
    "maximum-drops-nan": (lambda x: x.maximum(x.exp()), X),
    "cumsum-from-the-end": (lambda x: x.cumsum(1), X),
    "gelu-gradient-tanh-for-erf": (F.gelu, X),
    "relu-gradient-passes-at-zero": (F.relu, X),
    "tanh-gradient-slightly-large": (torch.tanh, X),
    "silu-gradient-lacks-a-term": (F.silu, X),
    "softmax-gradient-last-axis": (lambda x: x.softmax(0), X),
    "embedding-gradient-of-padding": (nn.Embedding(2, 3, padding_idx=0), INDICES),
    "convolution-bias-gradient-halved": (nn.Conv2d(2, 2, 3), IMAGE),
    "convolution-gradient-unflipped": (nn.Conv2d(2, 2, 3), IMAGE),
    "layer-norm-gradient-ignores-weight": (nn.LayerNorm(3), X),
    "batch-norm-gradient-as-in-evaluation": (nn.BatchNorm1d(3), X),
    "select-gradient-at-the-start": (lambda x: x[1], X),
    "zero-minus-x-is-x": (lambda x: torch.zeros_like(x) - x, X),
    "one-over-x-is-x": (lambda x: torch.ones_like(x) / x, X),
    "transposes-merged-backwards": (lambda x: x[0].permute(1, 0, 2).permute(0, 2, 1), IMAGE),
    "narrowing-cast-dropped": (lambda x: x.half().float(), X),
    "select-drops-negation": (lambda x: torch.where(~(x > 0), x, x.exp()), X),
    "short-reversal-dropped": (lambda x: x.flip(0), X),
    "constants-folded-in-float16": (lambda x: x + torch.arange(3.0).exp(), X),
    "merging-confuses-close-constants": (lambda x: x * 0.51 + 0.52, X),
    "stablehlo-convolution-padding-off-by-one": (nn.Conv2d(2, 2, 3, padding=1), IMAGE),
    "stablehlo-window-padding-off-by-one": (nn.MaxPool2d(3, 1, padding=1), IMAGE),
    "stablehlo-round-half-away": (torch.round, X),
    "stablehlo-ceil-as-floor": (torch.ceil, X),
    "stablehlo-ge-as-gt": (lambda x: x >= 0.5, X),
    "stablehlo-logical-shift": (lambda x: x >> 1, INDICES),
    "stablehlo-scatter-overwrites": (lambda x, at: x.scatter_add(0, at[None], x[:1]), X, INDICES),
    "stablehlo-sort-always-ascends": (lambda x: x.sort(descending=True)[0], X),
    "stablehlo-reverse-first-axis-only": (lambda x: x.flip(0, 1), X),
    "onnx-layer-norm-default-epsilon": (nn.LayerNorm(3, eps=0.1), X),
    "onnx-gelu-never-approximate": (nn.GELU("tanh"), X),
    "onnx-softmax-default-axis": (lambda x: x.softmax(0), X),
    "onnx-convolution-padding-off-by-one": (nn.Conv2d(2, 2, 3, padding=1), IMAGE),
    "onnx-pad-ends-swapped": (lambda x: F.pad(x, (1, 2)), X),
}


def test_there_is_a_model_for_every_fault():
    assert MODELS.keys() == FAULTS.keys() and len(FAULTS) >= 53


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_changes_the_text_only_while_it_is_planted(name):
    fault, (model, *args) = FAULTS[name], MODELS[name]
    export = exporter.export_gradients if fault.gradients_only else exporter.export
    args = tuple(x.clone().requires_grad_(fault.gradients_only and x.is_floating_point()) for x in args)

    def text():
        return export(model, args, target=fault.target).text

    sound = text()
    with fault.planted():
        assert text() != sound
    assert text() == sound


@pytest.mark.parametrize(
    ("examples", "verdicts"), [(200, ["pass", "pass"]), (0, ["inconclusive", "internal-error"])]
)
def test_the_search_is_a_suite_that_fails_when_faults_stay_hidden(examples, verdicts):
    job = Job("tools.plant_faults", seed=1, options={"faults": ["matmul-in-bfloat16"], "examples": examples})
    assert [result.verdict for result in run_here(job)] == verdicts
