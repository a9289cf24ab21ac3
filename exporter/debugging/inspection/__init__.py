"""What is in a model: its graph at each stage, its work and memory, and which targets can take it."""

from .listings import listing, listing_after
from .page import render_page
from .survey import pass_report, survey

__all__ = ["listing", "listing_after", "pass_report", "render_page", "survey"]
