"""See `manifest`."""
