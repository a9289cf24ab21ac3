"""Frozen cases: artifacts with inputs, expected values and tolerances, to replay without PyTorch."""
