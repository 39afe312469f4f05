"""Images that a program holds in memory. Each becomes a lossless file, and is then read like any other."""

import io
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

from dgjax.data.pixels import budget
from dgjax.errors import DataError

CHANNELS = (1, 3, 4)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def items(images: Any) -> Iterator[Any]:
    """Each path or image in `images`, which may be one alone. Three axes are one image, and four a batch."""
    if is_path(images) or isinstance(images, Image.Image) or len(getattr(images, "shape", ())) in (2, 3):
        return iter([images])
    if isinstance(images, bytes | dict) or not hasattr(images, "__iter__"):
        raise _not_an_image("The input", images)
    return iter(images)


def content(image: Any, name: str, pixel_range: str | None = None) -> bytes:
    """The bytes of a file that holds a path's, a PIL image's or an array's pixels."""
    out = io.BytesIO()
    if is_path(image):
        try:
            return pathlib.Path(image).expanduser().read_bytes()
        except OSError as error:
            raise DataError(f"Cannot read {image}: {error.strerror}.") from error
    if isinstance(image, Image.Image):
        try:
            budget.check_pixels(*image.size)
            upright = ImageOps.exif_transpose(image)
            upright.save(out, "PNG" if upright.mode in _PNG_MODES else "TIFF", compress_level=0)
        except (OSError, ValueError) as error:
            raise DataError(f"Cannot read {name}: {error}.") from error
        return out.getvalue()
    pixels = _pixels(image, name, pixel_range)
    if pixels.dtype == np.uint8:
        return content(Image.fromarray(pixels), name)
    colours = "minisblack" if pixels.ndim == 2 else "rgb"
    tifffile.imwrite(out, pixels, photometric=colours, metadata=None, software=False)
    return out.getvalue()


def _pixels(image: Any, name: str, pixel_range: str | None) -> np.ndarray:
    if not hasattr(image, "shape"):
        raise _not_an_image(name, image)
    _check_shape(tuple(image.shape), name)  # before anything is copied
    pixels = np.asarray(image)
    if pixels.dtype.kind not in "uif":
        raise _not_an_image(name, image)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    lowest = pixels.min()
    highest = pixels.max()
    if not np.isfinite([lowest, highest]).all():
        raise DataError(f"{name} has pixels that are NaN or infinite. Replace them, as np.nan_to_num does.")
    if pixel_range:
        return pixels.astype(np.float32)
    white = 1 if pixels.dtype.kind == "f" else 255
    if not 0 <= lowest <= highest <= white:
        raise DataError(
            f"{name} holds {pixels.dtype} values from {lowest:g} to {highest:g}. Give uint8, uint16, "
            "or floats from 0 to 1 that are not normalised: the model does that itself. For other "
            "values, train with a pixel_range."
        )
    return np.rint(pixels * (255 / white)).astype(np.uint8)


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if 0 in shape or not (len(shape) == 2 or (len(shape) == 3 and shape[-1] in CHANNELS)):
        raise DataError(
            f"{name} has the shape {shape}, and an image is [height, width] or [height, width, "
            "channels]. Move PyTorch's channels to the end, or give a batch of grey images a last axis of 1."
        )
    try:
        budget.check_pixels(shape[1], shape[0])
    except ValueError as error:
        raise DataError(f"Cannot read {name}: {error}.") from error


def _not_an_image(name: str, value: Any) -> DataError:
    return DataError(
        f"{name} is of type {type(value).__name__}. Give paths, PIL images, arrays of pixels, or one set of "
        "images, such as the `target` of data that was loaded with one."
    )
