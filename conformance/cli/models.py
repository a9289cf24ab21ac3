"""mlir-conformance models"""

from __future__ import annotations

from typing import Any

import click

from conformance.suites.models.architectures import ARCHITECTURES

from .shared import quantize_option, run_suite, suite_options


@click.command()
@click.argument("models", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="List the built-in architectures, and exit.")
@quantize_option
@suite_options
def command(models: tuple[str, ...], list_only: bool, **shared: Any) -> None:
    """Run whole models, forward and gradients.

    MODELS are model files, folders of them, or built-in architectures by name, pattern or family. Without
    them, all the transformers architectures run, at small sizes and with random weights. The family
    torchvision has ten classifiers, and needs that package. transformers and timm sweep every architecture
    of that library, and a pattern such as transformers/qwen* some of them. causal sweeps transformers'
    language models as generators.
    A model file is executed as Python.
    """
    if list_only:
        click.echo("\n".join(f"{name:<20}{each.family}" for name, each in ARCHITECTURES.items()))
        return
    run_suite("models", {"models": list(models)}, shared)
