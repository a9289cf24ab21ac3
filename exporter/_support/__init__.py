"""Helpers that know nothing of the product: processes, progress, text and imports."""
