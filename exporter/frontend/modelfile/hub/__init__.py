"""Models that are named and not written in a file: `hf:NAME` and `timm:NAME`."""
