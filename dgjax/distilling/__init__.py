"""A small, quick model that answers as a large one does."""
