"""What is in a model: its graph at each stage, its work and memory, and which targets can take it."""

from .listings import listing
from .page import render_page
from .survey import survey

__all__ = ["listing", "render_page", "survey"]
