"""Can another objective make DISPEL's mask beat a refitted head? docs/dispel.md has the answer."""
