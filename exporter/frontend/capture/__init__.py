"""From a model to a functional aten FX graph."""

from .captured import Captured, Slot
from .modes import capture_forward, capture_gradients

__all__ = ["Captured", "Slot", "capture_forward", "capture_gradients"]
