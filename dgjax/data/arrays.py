"""Images that a program holds in memory. Each becomes a lossless file, and is then read like any other."""

import io
import os
import pathlib
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tifffile
from PIL import Image, ImageOps

from dgjax.data.images import Images
from dgjax.data.names import clean, spellings
from dgjax.data.pixels import budget
from dgjax.errors import DataError
from dgjax.runtime.words import listed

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


def labelled(
    images: Any,
    labels: Any,
    domains: Any = None,
    classes: Sequence[str] | None = None,
    pixel_range: str | None = None,
) -> list[Images]:
    """One set for each domain. With `classes`, a label that is a number is a place among them."""
    names = _names(labels, "labels", classes)
    is_grey_batch = len(getattr(images, "shape", ())) == 3 and len(images) == len(names) > 1
    given = list(images if is_grey_batch else items(images))
    if not given or len(given) != len(names):
        raise DataError(
            f"There are {len(given)} images, {len(names)} labels. Give some images, and the same number of "
            "each."
        )
    where = ["images"] * len(given) if domains is None else column(domains, "domains", len(given))
    shown = [os.fspath(each) if is_path(each) else f"images[{i}]" for i, each in enumerate(given)]
    files = [content(each, name, pixel_range) for each, name in zip(given, shown, strict=True)]
    table, numbers = np.unique(names, return_inverse=True)
    every = Images.from_bytes("images", table.tolist(), files, numbers, shown)
    return [every.take(np.array(where) == domain).named(domain) for domain in sorted(set(where))]


def column(values: Any, what: str, images: int) -> list[str]:
    """A name for each of so many images."""
    names = _names(values, what)
    if len(names) != images:
        raise DataError(f"There are {images} images, {len(names)} {what}. Give the same number of each.")
    return names


def class_table(classes: Any, labels: Any) -> tuple[str, ...]:
    """The user's classes, checked so that `labels` mean the same to the model as they do here."""
    table = tuple(clean(str(name)) for name in _values(classes))
    missing = not all(isinstance(name, str | int) for name in _values(classes))
    if missing or not table or "" in table or len(set(spellings([table]).values())) < len(table):
        raise DataError(f"classes must name each class once, and they are: {listed(table, 20)}.")
    if not _are_numbers(_values(labels)):
        strangers = sorted(set(_names(labels, "labels", table)) - set(table))
        if strangers:
            raise DataError(f"labels has {listed(strangers)}, which classes lacks: {listed(table, 20)}.")
    elif all(name.isdecimal() for name in table) and table != tuple(map(str, range(len(table)))):
        raise DataError(
            f"The classes are numbers ({listed(table)}), so a label such as 1 could be a class or a place "
            "among them. Give the classes themselves as labels, np.array(classes)[labels], and no classes."
        )
    return table


def _values(given: Any) -> list[Any]:
    """Python's own values, each of the type that it had: NumPy would turn a NaN among names into "nan"."""
    values = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
    return [int(each) if isinstance(each, float) and each.is_integer() else each for each in values]


def _are_numbers(values: Sequence[Any]) -> bool:
    return bool(values) and all(isinstance(each, int) for each in values)


def _names(given: Any, what: str, classes: Sequence[str] | None = None) -> list[str]:
    values = _values(given)
    for i, value in enumerate(values):
        # An array of texts holds a NaN as "nan", which is a name only if the classes say so.
        is_nan = isinstance(value, str) and value == "nan" and value not in (classes or ())
        if not isinstance(value, str | int) or is_nan or not clean(str(value)):
            raise DataError(
                f"{what} must hold one name or whole number for each image, with none missing, and "
                f"{what}[{i}] is {reprlib.repr(value)}."
            )
    if classes is None or not _are_numbers(values):
        return [clean(str(value)) for value in values]
    if min(values) < 0 or max(values) >= len(classes):
        raise DataError(
            f"{what} run from {min(values)} to {max(values)}, but there are {len(classes)} classes."
        )
    return [clean(str(classes[number])) for number in values]
