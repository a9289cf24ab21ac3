"""Looking into an export: `trace`, `inspect` and `bench`."""
