"""Running jobs: worker processes, a cluster, the order of work, and the journal. Imports no PyTorch."""
