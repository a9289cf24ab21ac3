"""Python that chooses a path by a tensor's data: each path is traced, and the traces are joined."""
