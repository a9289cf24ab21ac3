"""An exported program, and calling it like the model."""
