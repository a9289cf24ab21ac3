"""The `models` suite: whole architectures, and the model files that the user names."""
