"""Images that a program holds in memory. Each becomes a lossless file, and is then read like any other."""

import io
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

from dgjax.data.images import Images
from dgjax.data.names import clean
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
    if not hasattr(image, "shape") or (pixels := np.asarray(image)).dtype.kind not in "uif":
        raise _not_an_image(name, image)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[-1] in CHANNELS)):
        raise DataError(
            f"{name} has the shape {pixels.shape}, and an image is [height, width] or [height, width, "
            "channels]. Move PyTorch's channels to the end, or give a batch of grey images a last axis of 1."
        )
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    if pixel_range:
        return pixels.astype(np.float32)
    white = 1 if pixels.dtype.kind == "f" else 255
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise DataError(
            f"{name} holds {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}. Give uint8, "
            "or floats from 0 to 1 that are not normalised: the model does that itself."
        )
    return np.rint(pixels * (255 / white)).astype(np.uint8)


def _not_an_image(name: str, value: Any) -> DataError:
    return DataError(
        f"{name} is of type {type(value).__name__}. Give paths, PIL images, arrays of pixels, or one set of "
        "images, such as the `target` of data that was loaded with one."
    )


def labelled(
    images: Any,
    labels: Any,
    domains: Any = None,
    classes: Sequence[str] | None = None,
    pixel_range: str | None = None,
) -> list[Images]:
    """One set for each domain. With `classes`, a label that is a number is a place among them."""
    names = _names(labels, "labels", classes)
    rows = images if len(getattr(images, "shape", ())) == 3 and len(images) == len(names) > 1 else None
    given = list(items(images) if rows is None else rows)  # the labels tell a grey batch from one image
    where = ["images"] * len(given) if domains is None else _names(domains, "domains")
    if not given or not len(given) == len(names) == len(where):
        counts = f"{len(given)} images, {len(names)} labels" + (
            "" if domains is None else f", {len(where)} domains"
        )
        raise DataError(f"There are {counts}. Give some images, and the same number of each.")
    shown = [os.fspath(each) if is_path(each) else f"images[{i}]" for i, each in enumerate(given)]
    files = [content(each, name, pixel_range) for each, name in zip(given, shown, strict=True)]
    table, numbers = np.unique(names, return_inverse=True)
    every = Images.from_bytes("images", table.tolist(), files, numbers, shown)
    return [every.take(np.array(where) == domain).named(domain) for domain in sorted(set(where))]


def _names(values: Any, what: str, classes: Sequence[str] | None = None) -> list[str]:
    array = np.atleast_1d(np.asarray(values))
    if array.dtype.kind == "f" and np.all(array % 1 == 0):
        array = array.astype(int)
    names = [each if isinstance(each, str | int | np.integer) else "" for each in array.tolist()]
    if not all(clean(str(name)) for name in names):
        raise DataError(f"{what} must hold one name or whole number for each image, with none missing.")
    if classes is None or array.dtype.kind not in "ui":
        return [clean(str(name)) for name in names]
    if array.size and not 0 <= array.min() <= array.max() < len(classes):
        raise DataError(
            f"{what} run from {array.min()} to {array.max()}, but there are {len(classes)} classes."
        )
    return [clean(str(classes[number])) for number in array]
