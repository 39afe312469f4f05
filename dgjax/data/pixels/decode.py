"""From an image file to RGB pixels. Indexing, training and prediction all decode here."""

import functools
import io
import struct
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps

from dgjax.data.pixels import budget, raster, tiff
from dgjax.errors import DataError
from dgjax.runtime import resizing

MAX_PIXELS = budget.MAX_PIXELS
LONGEST = 8  # times the side that is kept, of an image that is resized before it is cropped
END_OF_JPEG = b"\xff\xd9"

# Pillow knows more, but some of its readers accept any bytes, and one runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF", "PSD", "QOI")
_DEEP_PNG = {b"\x10\x02": 3, b"\x10\x04": 2, b"\x10\x06": 4}  # bit depth and colour type: samples


class UnreadableError(DataError):
    """A file that is not a usable image, with the `reason` apart from the file's name."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason

    def __str__(self) -> str:
        return "Cannot read {}: {}.".format(*self.args)


def decode(
    data: bytes, name: str = "image", at_least: int | None = None, pixel_range: str | None = None
) -> Image.Image:
    """The picture in a file, upright and in RGB, whatever the file's name says it is.

    With `at_least`, a large JPEG is shrunk while it is decoded, which is several times faster. Both
    sides stay at or above twice that length. A very large image in any format is shrunk too.
    `pixel_range` says what is black and white in an image of more than 8 bits: see `ranges.parse`.
    """
    try:
        if tiff.is_tiff(data):
            page = tiff.first_page(data)
            if not tiff.suits_pillow(page):
                return _decode_tiff(page, data, at_least, pixel_range)
        if pixel_range and is_deep_colour_png(data):
            return _decode_deep_png(data, at_least, pixel_range)
        return _decode_whole(data, at_least, pixel_range)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise a dozen types on damaged files
        raise UnreadableError(name, str(error).rstrip(".") or type(error).__name__) from error


def is_deep_colour_png(data: bytes) -> bool:
    """Pillow reads only the high byte of these."""
    return data.startswith(b"\x89PNG") and data[24:26] in _DEEP_PNG


def resize(image: Image.Image, size: int, mode: str) -> np.ndarray:
    """uint8 [size, size, 3]: an RGB image made square, as `resizing` says."""
    how = resizing.parse(mode)
    method = Image.Resampling[(how.filter or "bilinear").upper()]
    width, height = _scaled(image, size, how)
    to_pixels = int if how.floor else round
    left, top = (to_pixels((side - size) / 2) for side in (width, height))
    if max(width, height) <= (LONGEST * size if how.whole else size):
        square = (left, top, left + size, top + size)  # black where it lies outside the image
        return np.asarray(image.resize((width, height), method).crop(square))
    # The same but for rounding, without enlarging the rest of a long strip.
    x0, x1 = (x * image.width / width for x in (left, left + size))
    y0, y1 = (y * image.height / height for y in (top, top + size))
    return np.asarray(image.resize((size, size), method, (x0, y0, x1, y1)))


def _scaled(image: Image.Image, size: int, how: resizing.Resizing) -> list[int]:
    """The width and height before the image is cropped or padded."""
    if how.pad:
        return [max(round(side / max(image.size) * size), 1) for side in image.size]
    shorter = int(size / how.share)
    return [shorter * side // min(image.size) if how.crop else shorter for side in image.size]


def format_of(start: bytes) -> str | None:
    """The image format that a file's first 16 bytes announce."""
    _register_formats()
    for name in _FORMATS:
        accepts = Image.OPEN[name][1] if name in Image.OPEN else None
        if accepts and accepts(start[:16]) is True:
            return name
    return None


_register_formats = functools.cache(Image.init)


def _open(data: bytes) -> Image.Image:
    # Not Image.open: its limit on pixels refuses real photographs, and changing it affects the whole process.
    kind = format_of(data)
    if kind is None:
        raise ValueError(_why_not_an_image(data))
    image = Image.OPEN[kind][0](io.BytesIO(data), "")
    budget.check_pixels(*image.size)
    return image


def _decode_tiff(page: Any, data: bytes, at_least: int | None, pixel_range: str | None) -> Image.Image:
    size = page.imagewidth, page.imagelength
    budget.check_pixels(*size)
    with budget.reserved(len(data) + tiff.needed(page), *size):
        picture = raster.from_raster(tiff.read(page, data), at_least, pixel_range)
        return _upright(picture, page.tags.valueof("Orientation"))


def _decode_deep_png(data: bytes, at_least: int | None, pixel_range: str) -> Image.Image:
    header = _open(data)
    with budget.reserved(len(data) + 8 * header.width * header.height, *header.size):
        samples = imagecodecs.png_decode(data)
        mode = {2: "LA", 3: "RGB", 4: "RGBA"}[samples.shape[-1]]
        picture = raster.from_raster(raster.Raster.of(samples, mode, 16), at_least, pixel_range)
        del samples
        return _upright(picture, _orientation(header))


def _decode_with_pillow(data: bytes, at_least: int | None, pixel_range: str | None) -> Image.Image:
    image = _open(data)
    full_size = image.size
    if at_least:
        image.draft(None, (2 * at_least, 2 * at_least))
    with budget.reserved(len(data) + budget.needed_by_pillow(image, full_size), *image.size):
        image.load()
        orientation = _orientation(image)
        picture = raster.from_pillow(image, at_least, pixel_range)
        del image  # before another thread is given its memory
        return _upright(picture, orientation)


def _decode_whole(data: bytes, at_least: int | None, pixel_range: str | None) -> Image.Image:
    try:
        return _decode_with_pillow(data, at_least, pixel_range)
    except OSError as error:
        if format_of(data) != "JPEG" or "truncated" not in str(error):
            raise
    # Some writers omit the end marker. No pixel is lost if it does not matter what would have come next.
    endings = (filler * 64 + END_OF_JPEG for filler in (b"\x00", b"\xaa"))
    one, other = (_decode_with_pillow(data + ending, at_least, pixel_range) for ending in endings)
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


def _orientation(image: Image.Image) -> Any:
    image.load()  # a TIFF turns itself as it loads, and drops the tag
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return None  # viewers too show the pixels of a file whose metadata is damaged


def _upright(picture: Image.Image, orientation: Any) -> Image.Image:
    """`orientation` is the file's EXIF tag, which a converted picture has lost."""
    if orientation in range(2, 9):
        picture.info = {key: value for key, value in picture.info.items() if key == "depth"}
        picture.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(picture, in_place=True)
    return picture
