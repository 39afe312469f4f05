"""See `manifest`."""


class Files:
    stamp = None
