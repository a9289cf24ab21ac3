"""The suites. Each plans items and runs them, as `conformance.harness.work` describes."""
