"""Checks generated models, and turns each failure into a small reproducer."""

DEFAULT_EXAMPLES = 500
