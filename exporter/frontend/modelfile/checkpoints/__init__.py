"""Saved weights: from what `--weights` names to the model's tensors. No checkpoint can run code."""

from .loading import load_weights

__all__ = ["load_weights"]
