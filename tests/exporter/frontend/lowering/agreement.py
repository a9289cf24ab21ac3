"""Checks a model against eager, on real runtimes."""

import torch

import exporter
from exporter.compiler.options import ExportOptions
from exporter.compiler.stages import Stages
from exporter.execution.program import Program
from exporter.frontend.capture import capture_forward, capture_gradients

TARGETS = ("onnx", "stablehlo")
# A dynamic size that may be 1 takes another trace.
AT_LEAST_TWO = torch.export.Dim("n", min=2)


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype).requires_grad_()


def stages_of(model, args, gradients=True, dynamic_shapes=None):
    return Stages(
        (capture_gradients if gradients else capture_forward)(model, args, None, dynamic_shapes),
        ExportOptions("onnx"),
    )


def agree(model, args, *others, gradients=True, dynamic_shapes=None, targets=TARGETS, reference=None):
    """The outputs, and the gradients unless they are turned off. Gives the stages of the last target."""
    stages = stages_of(model, args, gradients, dynamic_shapes)
    for target in targets:
        stages = stages.for_target(target)
        report = exporter.check(Program.of(stages), reference or model, args, other_inputs=others)
        assert report.passed, f"{target}: {report}"
    return stages
