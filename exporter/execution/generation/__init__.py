"""Generation from a compiled artifact, on NumPy arrays. Needs neither PyTorch nor transformers."""
