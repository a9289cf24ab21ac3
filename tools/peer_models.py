"""The models on which our ONNX is compared with torch.onnx's, at their real sizes, with random weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

from .benchmark_models import Example, OneResult, tokens

# Of a Llama of 135 million parameters, with a smaller vocabulary.
_LLAMA = {
    "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3,
    "num_hidden_layers": 30,
}  # fmt: skip
_MINI_LM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}


def _image() -> tuple[torch.Tensor, ...]:
    return (torch.randn(1, 3, 224, 224),)


def _transformer(
    name: str, field: str, inputs: Callable[[], tuple[torch.Tensor, ...]], **settings: Any
) -> Example:
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings))
    for (
        module
    ) in model.modules():  # Fresh statistics and biases are ones and zeros, which an exporter may drop.
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(std=0.1)
        if isinstance(getattr(module, "bias", None), torch.Tensor):
            nn.init.normal_(module.bias, std=0.02)
    return OneResult(model, field, **{"use_cache": False} if "LM" in name else {}), inputs()


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True), nn.Linear(512, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(x)[0])


def _small_cnn() -> Example:
    blocks = ((nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 16), (16, 32)))
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 8 * 8, 10)), (torch.randn(1, 3, 32, 32),)


_classifier = functools.partial(_transformer, field="logits", inputs=_image)
BUILDERS: dict[str, Callable[[], Example]] = {
    "resnet-50": lambda: _classifier("ResNetForImageClassification"),
    "mobilenet-v2": lambda: _classifier("MobileNetV2ForImageClassification", initializer_range=0.2),
    "vit-base": lambda: _classifier("ViTForImageClassification"),
    "bert-base": lambda: _transformer("BertModel", "last_hidden_state", tokens),
    "gpt2": lambda: _transformer("GPT2LMHeadModel", "logits", tokens),
    "llama-135m": lambda: _transformer("LlamaForCausalLM", "logits", tokens, **_LLAMA),
    "lstm": lambda: (_Tagger(), (torch.randn(1, 32, 128),)),
    "small-cnn": _small_cnn,
    "minilm": lambda: _transformer("BertModel", "last_hidden_state", tokens, **_MINI_LM),
}


def build(name: str) -> Example:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with torch.no_grad():
        model, inputs = BUILDERS[name]()
    return model.eval(), inputs
