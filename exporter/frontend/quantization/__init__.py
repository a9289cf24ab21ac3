"""Quantises a float model by calling torchao, which chooses every scale and zero point."""

from .recipes import Inputs, Quantized, is_quantized, quantize

__all__ = ["Inputs", "Quantized", "is_quantized", "quantize"]
