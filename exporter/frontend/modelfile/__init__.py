"""Model files: from a path on the command line to a model and its example inputs."""

from .loader import ModelFile, load_model_file

__all__ = ["ModelFile", "load_model_file"]
