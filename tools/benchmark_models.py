"""The models that the export benchmark measures. Each builder gives a module and its example inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

Example = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]

REAL_MODELS = ("resnet-50", "distilgpt2", "bert-base")
NODES_PER_BLOCK = 5


class OneResult(torch.nn.Module):
    """Positional tensors in and one tensor out, which every exporter takes."""

    def __init__(self, model: torch.nn.Module, field: str, **options: Any) -> None:
        super().__init__()
        self.model, self.field, self.options = model, field, options

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        masking = {} if mask is None else {"attention_mask": mask}
        return getattr(self.model(x, **masking, **self.options), self.field)


class _Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(width, width).uniform_(-1 / width, 1 / width))
        self.bias = torch.nn.Parameter(torch.zeros(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.tanh(x @ self.weight + self.bias) * 0.5


def stack(blocks: int, width: int = 8) -> Example:
    return torch.nn.Sequential(*(_Block(width) for _ in range(blocks))).eval(), (torch.randn(2, width),)


def tokens() -> tuple[torch.Tensor, ...]:
    return torch.randint(0, 30_000, (1, 128)), (torch.arange(128) < 120).long()[None]


def _resnet() -> Example:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return OneResult(model, "logits"), (torch.randn(1, 3, 224, 224),)


def _gpt2() -> Example:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return OneResult(model, "logits", use_cache=False), tokens()


def _bert() -> Example:
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased", add_pooling_layer=False)
    return OneResult(model, "last_hidden_state"), tokens()


def _llama_without_weights() -> Example:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
        return OneResult(model, "logits", use_cache=False), tokens()


BUILDERS: dict[str, Callable[[], Example]] = {
    "resnet-50": _resnet,
    "distilgpt2": _gpt2,
    "bert-base": _bert,
    "tiny": lambda: stack(2),
    "3gb": lambda: stack(48, 4096),
    "llama-7b-meta": _llama_without_weights,
}


def build(name: str) -> Example:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, inputs = BUILDERS[name]()
    for weight in model.state_dict().values():
        weight.sum()  # Weights are mapped from their file, and reading them is no part of an export.
    return model.eval(), inputs
