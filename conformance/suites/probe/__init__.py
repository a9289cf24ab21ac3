"""Finds which operators, dtypes and ranks a runtime takes, and writes that as a profile."""

DEFAULT_EXAMPLES = 400
# The case that says whether the runtime takes dynamic sizes.
DYNAMIC_CASE = "dynamic sizes"
