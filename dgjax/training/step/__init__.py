"""The compiled training step, and the memory that it needs."""
