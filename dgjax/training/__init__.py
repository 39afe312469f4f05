"""The one training loop, and the cached stages that it fills."""
