"""Grey and RGB TIFF files of any depth, byte order and layout, through tifffile."""

import io
import logging
import math
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from dgjax.data.pixels.raster import Raster

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_PILLOWS = (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)
_ALPHAS = {EXTRASAMPLE.ASSOCALPHA: "a", EXTRASAMPLE.UNASSALPHA: "A"}

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # a damaged file gets one message, ours


def is_tiff(data: bytes) -> bool:
    return data[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def first_page(data: bytes) -> Any:
    try:
        return tifffile.TiffFile(io.BytesIO(data)).pages.first
    except Exception as error:  # of many types, as the damage has it
        raise ValueError("the TIFF file's header is damaged or cut off; copy or export it again") from error


def suits_pillow(page: Any) -> bool:
    """Whether it is black and white, or in a colour space that tifffile would leave unconverted."""
    return page.bitspersample == 1 or page.photometric in _PILLOWS


def needed(page: Any) -> int:
    """Bytes to read the page, beside its file. A strip is held packed, unpacked and in its place."""
    if page.is_final or page.dtype is None:
        return 0
    return page.nbytes + math.prod(page.chunks) * page.dtype.itemsize + max(page.databytecounts, default=0)


def read(page: Any, data: bytes) -> Raster:
    mode = _mode(page)
    if any(
        start + count > len(data) for start, count in zip(page.dataoffsets, page.databytecounts, strict=True)
    ):
        raise ValueError("the TIFF file is truncated")
    if page.is_final:  # stored as it is used, so it needs no copy
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        stored = np.frombuffer(data, dtype, page.size, page.dataoffsets[0]).reshape(page.shaped)
    else:
        try:
            stored = page.asarray(squeeze=False, maxworkers=1, buffersize=2**22)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"the TIFF file's pixels cannot be unpacked ({error}); export it again, uncompressed"
            ) from error
    # [planes, depth, height, width, samples], where the bands are either the planes or the samples.
    samples = stored[0, 0] if len(stored) == 1 else np.moveaxis(stored[:, 0, ..., 0], 0, -1)
    bits = 8 * samples.itemsize if isinstance(page.bitspersample, tuple) else page.bitspersample
    return Raster.of(samples, mode, bits, page.photometric == PHOTOMETRIC.MINISWHITE)


def _mode(page: Any) -> str:
    bands = page.samplesperpixel
    remedy = "save it as grey or RGB"
    if page.dtype is None or page.dtype.kind not in "uif":
        raise ValueError(f"the TIFF file's values are not real numbers of a known size; {remedy}")
    if page.photometric == PHOTOMETRIC.RGB and bands >= 3:
        extra = page.extrasamples or [EXTRASAMPLE.UNASSALPHA]
        return "RGB" + (_ALPHAS.get(extra[0], "") if bands > 3 else "")
    if page.photometric not in _GREY:
        name = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"the TIFF file's colour space, {name}, is not supported; {remedy}")
    if bands == 1:
        return "L"
    if bands == 2 and page.extrasamples and page.extrasamples[0] in _ALPHAS:
        return "L" + _ALPHAS[page.extrasamples[0]]
    raise ValueError(
        f"the TIFF file has {bands} bands and does not say which are red, green and blue; "
        "save the one or three that you want as grey or RGB"
    )
