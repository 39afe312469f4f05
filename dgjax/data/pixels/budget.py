"""The memory that decoding may take, shared by all threads: large images wait for their turn."""

import contextlib
import threading
from collections.abc import Iterator

from PIL import Image

MAX_PIXELS = 250_000_000  # phone cameras reach 200 million
MAX_BYTES = 1_050_000_000  # that many pixels of 4 bytes, and their file
WHOLE = 2**25  # an image with more pixels is shrunk tile by tile
# Bytes a pixel that these decoders hold at their peak, the finished image included.
_PEAKS = {"WEBP": 17, "AVIF": 16, "JPEG2000": 24, "TIFF": 8, "PSD": 8, "QOI": 12, "GIF": 2}

_turn = threading.Condition()
_taken = 0


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels; shrink it")


def needed_by_pillow(image: Image.Image, full_size: tuple[int, int]) -> int:
    """Bytes to load an opened file. A progressive JPEG holds its coefficients at full size."""
    stored = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    needed = image.width * image.height * _PEAKS.get(image.format or "", stored) + 16 * sum(image.size)
    if image.info.get("progressive"):
        samples = [across * down for _, across, down, _ in getattr(image, "layer", [])] or [1]
        needed += 2 * full_size[0] * full_size[1] * sum(samples) // max(samples)
    return needed


@contextlib.contextmanager
def reserved(needed: int, width: int, height: int) -> Iterator[None]:
    """Waits until `needed` bytes are free, with room to convert the pixels."""
    global _taken
    if needed > MAX_BYTES:
        raise ValueError(
            f"{width} x {height} in this format takes {needed / 1e6:,.0f} MB to read, which is over the "
            f"limit of {MAX_BYTES / 1e6:,.0f} MB; shrink it, or save it as a baseline JPEG"
        )
    share = min(needed + 16 * min(width * height, WHOLE), MAX_BYTES)
    with _turn:
        _turn.wait_for(lambda: _taken + share <= MAX_BYTES)
        _taken += share
    try:
        yield
    finally:
        with _turn:
            _taken -= share
            _turn.notify_all()
