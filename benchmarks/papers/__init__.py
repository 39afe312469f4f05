"""Both papers' methods on PACS, each beside its controls. See docs/results.md."""
