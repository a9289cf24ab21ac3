"""The comparison with eager PyTorch: the oracle, tolerances and the report."""
