"""Can another objective make DISPEL's mask beat a refitted head? docs/results.md has the answer."""
