import pytest
import torch
from torch.nn import functional as F

import exporter

MODELS = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, scale=0.3),
    "softmax": lambda x: (x * x * 0.3).mT.softmax(-1),
    "log_softmax": lambda x: (-(x * 3e5)).log_softmax(-1),
    "logsumexp": lambda x: (x * 3e5).logsumexp(-1),
    "by hand": lambda x: ((scores := x * 3e5) - scores.amax()).exp(),
}


@pytest.mark.parametrize("keep", [(), ("attention", "softmax", "log_softmax")])
@pytest.mark.parametrize("name", MODELS)
def test_large_scaled_scores_less_their_maximum_do_not_overflow(name, keep):
    x = torch.randn(1, 4, 8, 16, generator=torch.Generator().manual_seed(0)) * 1e6
    program = exporter.export(MODELS[name], (x,), keep=keep)
    report = exporter.check(program, MODELS[name], (x,))
    assert report.passed, report
