"""Helpers that know nothing of the product: processes, progress and imports."""
