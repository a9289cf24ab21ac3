"""Generated modules with state, and series of calls on their entries."""

DEFAULT_EXAMPLES = 100
