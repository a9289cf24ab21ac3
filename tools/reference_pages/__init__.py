"""Generates the docs that restate the code: the reference pages and the manifest's JSON Schema."""
