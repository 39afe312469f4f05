"""A finished model at work: batched passes, `predict`, `evaluate` and `export`."""
