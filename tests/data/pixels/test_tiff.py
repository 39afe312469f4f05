"""One picture, stored in every way that scientific software stores it."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from dgjax.data.pixels.decode import decode
from dgjax.errors import DataError

RGB = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
RGB[0, :2] = [[0], [255]]
GREY = RGB[..., 0]
STORED = {
    "u1": lambda levels: levels,
    "u2": lambda levels: levels * 257.0,
    "i2": lambda levels: levels * 8.0 - 1000,
    "u4": lambda levels: levels * 257.0,
    "f2": lambda levels: levels / 255,
    "f4": lambda levels: levels / 255,
    "f8": lambda levels: levels / 255,
}


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("packing", [{}, dict(compression="zlib"), dict(compression="lzw", tile=(16, 16))])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", STORED)
def test_every_depth_order_and_layout_gives_the_picture(dtype, byteorder, packing):
    rgb, options = STORED[dtype](RGB).astype(dtype), packing | {"byteorder": byteorder}
    np.testing.assert_array_equal(decode(tiff(rgb, photometric="rgb", **options)), RGB)
    planar = tiff(np.moveaxis(rgb, -1, 0), photometric="rgb", planarconfig="separate", **options)
    np.testing.assert_array_equal(decode(planar), RGB)
    for photometric, expected in (("minisblack", GREY), ("miniswhite", 255 - GREY)):
        picture = decode(tiff(rgb[..., 0], photometric=photometric, **options))
        np.testing.assert_array_equal(picture, np.dstack([expected] * 3))


@pytest.mark.parametrize(("alpha", "stored", "seen"), [("unassalpha", 0.5, 229), ("assocalpha", 0.1, 229)])
@pytest.mark.parametrize(("photometric", "colours"), [("rgb", 3), ("minisblack", 1)])
def test_alpha_lies_on_white(photometric, colours, alpha, stored, seen):
    values = np.broadcast_to(np.float32([stored] * colours + [0.2]), (8, 8, colours + 1))
    picture = decode(tiff(values, photometric=photometric, extrasamples=[alpha]))
    np.testing.assert_allclose(picture, seen, atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_pillows(orientation):
    data = tiff(RGB, extratags=[(274, "H", 1, orientation)], compression="zlib")
    np.testing.assert_array_equal(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (tiff(np.zeros((9, 9, 7), "u2"), photometric="minisblack", planarconfig="contig"), "7 bands.*save"),
        (tiff(np.zeros((9, 9), "c8")), "not real numbers"),
        (tiff(RGB)[:-100], "truncated"),
        (tiff(RGB)[:12], "header is damaged"),
        (tiff(RGB, compression="zlib")[:-900] + bytes(900), "cannot be unpacked"),
    ],
    ids=range(5),
)
def test_a_refusal_names_its_cause(data, reason):
    with pytest.raises(DataError, match=rf"x\.tif.*{reason}"):
        decode(data, "x.tif")
