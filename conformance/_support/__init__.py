"""Helpers that know nothing of the suites: stored files and units."""
