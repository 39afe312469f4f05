"""The page that `evaluate --out` writes: the answer, charts, and pictures of the mistakes."""
