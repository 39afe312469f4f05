"""From an image file to RGB pixels. Indexing, training and prediction all decode here."""

import functools
import io
import struct

import numpy as np
from PIL import ExifTags, Image

from dgjax.errors import ConfigError, DataError, unknown

MAX_PIXELS = 250_000_000  # phone cameras reach 200 million
RESIZE_MODES = ("squash", "crop")
END_OF_JPEG = b"\xff\xd9"

# Pillow knows more, but some of its readers accept any bytes, and one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF", "PSD", "QOI")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableError(DataError):
    """A file that is not a usable image, with the `reason` apart from the file's name."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        return "Cannot read {}: {}.".format(*self.args)


def decode(data: bytes, name: str = "image", at_least: int | None = None) -> Image.Image:
    """The picture in a file, upright and in RGB, whatever the file's name says it is.

    With `at_least`, a large JPEG is shrunk while it is decoded, which is several times faster. Both
    sides stay at or above twice that length.
    """
    try:
        return to_rgb(_load(data, at_least))
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise a dozen types on damaged files
        raise UnreadableError(name, str(error).rstrip(".") or type(error).__name__) from error


def to_rgb(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation, brings any mode to 8-bit RGB and puts transparent parts on white."""
    image = _upright(image)
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(rgba, mask=rgba)
    return white


def resize(image: Image.Image, size: int, mode: str) -> np.ndarray:
    """uint8 [size, size, 3]: all of an RGB image ("squash"), or the largest square at its centre ("crop")."""
    if mode not in RESIZE_MODES:
        raise ConfigError(unknown("resize mode", mode, RESIZE_MODES))
    box = _central_square(*image.size, size) if mode == "crop" else None
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, box))


def _central_square(width: int, height: int, size: int) -> tuple[float, float, float, float]:
    """What torchvision's Resize and CenterCrop keep, found without enlarging the rest of a long strip."""

    def span(side: int) -> tuple[float, float]:
        resized = size * side // min(width, height)
        start = round((resized - size) / 2)
        return start * side / resized, (start + size) * side / resized

    (left, right), (top, bottom) = span(width), span(height)
    return left, top, right, bottom


def format_of(start: bytes) -> str | None:
    """The image format that a file's first 16 bytes announce."""
    _register_formats()
    for name in _FORMATS:
        accepts = Image.OPEN[name][1] if name in Image.OPEN else None
        if accepts and accepts(start[:16]) is True:
            return name
    return None


_register_formats = functools.cache(Image.init)


def _open(data: bytes, at_least: int | None) -> Image.Image:
    # Not Image.open: its limit on pixels refuses real photographs, and changing it affects the whole process.
    kind = format_of(data)
    if kind is None:
        raise ValueError(_why_not_an_image(data))
    image = Image.OPEN[kind][0](io.BytesIO(data), "")
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels; shrink it"
        )
    if at_least:
        image.draft(None, (2 * at_least, 2 * at_least))
    image.load()
    return image


def _load(data: bytes, at_least: int | None) -> Image.Image:
    try:
        return _open(data, at_least)
    except OSError as error:
        if format_of(data) != "JPEG" or "truncated" not in str(error):
            raise
    # Some writers omit the end marker. No pixel is lost if it does not matter what would have come next.
    one, other = (_open(data + filler * 64 + END_OF_JPEG, at_least) for filler in (b"\x00", b"\xaa"))
    if one.tobytes() != other.tobytes():
        raise ValueError("the JPEG file is truncated")
    return one


def _why_not_an_image(data: bytes) -> str:
    if not data:
        return "the file is empty"
    if data[4:8] == b"ftyp" and data[8:10] in (b"he", b"mi"):
        return "HEIC images are not supported; convert it to JPEG or PNG"
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if data[:256].lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "it is a web page, not an image; download it again"
    return "not an image in a known format"


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # a TIFF turns itself as it loads, and drops the tag
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return image  # viewers too show the pixels of a file whose metadata is damaged
    if turn is None:
        return image
    turned = image.transpose(turn)
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return turned


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey images, which Pillow would clip to white. A fixed range keeps images comparable."""
    values = np.asarray(image, np.float32)
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = min(float(finite.min()), 0.0), float(finite.max())
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    # Resampling overshoots a little, which must not move an image to the next range.
    fits = [(0.0, top) for top in ranges if low >= -0.1 * min(top, 255) and high <= 1.1 * top]
    black, white = fits[0] if fits else (low, max(high, low + 1))
    grey = np.clip(np.rint((finite - black) * (255 / (white - black))), 0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
