"""Quantises a float model by calling torchao, which chooses every scale and zero point."""

from .recipes import Inputs, NothingToQuantize, Quantized, is_quantized, quantize

__all__ = ["Inputs", "NothingToQuantize", "Quantized", "is_quantized", "quantize"]
