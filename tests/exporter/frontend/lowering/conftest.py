import pytest
import torch

from conformance.harness import oracle
from conformance.results import Verdict


def _tensor(item, generator):
    return item.clone() if isinstance(item, torch.Tensor) else torch.randn(item, generator=generator)


@pytest.fixture
def matches_eager():
    """Inputs are tensors or shapes. Each of `others` is another call; axes that differ are dynamic."""

    def check(function, *inputs, others=(), gradients=True, targets=("onnx",)):
        generator = torch.Generator().manual_seed(0)
        first, *rest = calls = [tuple(_tensor(it, generator) for it in call) for call in (inputs, *others)]
        for call in calls:
            for tensor in call:
                tensor.requires_grad_(gradients and tensor.is_floating_point())
        dynamic = tuple(
            {
                axis: torch.export.Dim.DYNAMIC(min=2)
                for axis in range(it.dim())
                if any(call[at].shape[axis] != it.shape[axis] for call in rest)
            }
            for at, it in enumerate(first)
        )
        mode = "gradients" if any(it.requires_grad for it in first) else "forward"
        case = oracle.Case(function, first, {}, mode, dynamic if any(dynamic) else None, rest)
        for target in targets:
            outcome = oracle.judge_on(case, target)
            assert outcome.verdict is Verdict.PASS, f"{target}: {outcome.verdict}: {outcome.detail}"

    return check
