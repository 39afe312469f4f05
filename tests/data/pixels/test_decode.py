import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from dgjax.data.pixels.decode import decode, resize
from dgjax.errors import DataError

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
RAMP = np.arange(256).reshape(16, 16)


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[("RGB", kind) for kind in ("JPEG", "BMP", "WEBP", "TIFF", "GIF", "PPM")],
        *[
            ("P", "PNG"),
            ("RGBA", "PNG"),
            ("CMYK", "JPEG"),
            ("CMYK", "TIFF"),
            ("LAB", "TIFF"),
            ("YCbCr", "JPEG"),
        ],
    ],
)
def test_a_colour_survives_every_mode_and_format(mode, kind):
    image = decode(saved(Image.new("RGB", (8, 8), (204, 51, 102)).convert(mode), kind))
    assert image.mode == "RGB"
    np.testing.assert_allclose(image.getpixel((4, 4)), (204, 51, 102), atol=4)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (RAMP.astype(np.uint8), "PNG"),
        ((RAMP * 257).astype(np.uint16), "PNG"),
        ((RAMP * 257).astype(">u2"), "TIFF"),
        ((RAMP * 257).astype(np.uint16), "PPM"),
        ((RAMP * 257).astype(np.int32), "TIFF"),
        ((RAMP / 255).astype(np.float32), "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        ((RAMP * 8 - 1000).astype(np.int32), "TIFF"),
    ],
)
def test_deep_grey_is_scaled_not_clipped(values, kind):
    np.testing.assert_array_equal(np.asarray(decode(saved(Image.fromarray(values), kind)))[..., 1], RAMP)


@pytest.mark.parametrize(
    ("image", "options", "grey"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, 255),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 51)), {}, 204),
        (Image.new("LA", (2, 2), (0, 0)), {}, 255),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, 255),
        (Image.new("RGB", (2, 2)), {"transparency": (0, 0, 0)}, 255),
        (Image.new("I;16", (2, 2)), {"transparency": 0}, 255),
        (Image.new("1", (1, 1), 1), {}, 255),
    ],
)
def test_transparency_lies_on_white(image, options, grey):
    assert decode(saved(image, **options)).getpixel((0, 0)) == (grey,) * 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(Image.fromarray(NOISE), kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape[:2] == ((64, 48) if orientation > 4 else (48, 64))
    np.testing.assert_array_equal(decode(data), expected)
    np.testing.assert_array_equal(ImageOps.exif_transpose(decode(data)), expected)  # no tag is left


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_metadata_does_not_hide_the_picture():
    assert decode(saved(Image.fromarray(NOISE), "PNG", exif=b"Exif\0\0nonsense")).size == (64, 48)


def test_a_jpeg_without_its_end_marker_is_whole_but_a_cut_one_is_not():
    data = saved(Image.fromarray(NOISE), "JPEG")
    np.testing.assert_array_equal(decode(data[:-2]), decode(data))
    with pytest.raises(DataError, match=r"cut\.jpg.*truncated"):
        decode(data[:-300], "cut.jpg")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (saved(Image.fromarray(NOISE))[:2000], "truncated"),
    ],
    ids=range(5),
)
def test_unreadable_files_are_named_with_the_cause(data, reason):
    with pytest.raises(DataError, match=rf"x\.png.*{reason}"):
        decode(data, "x.png")


def test_too_many_pixels_are_refused_from_the_header():
    data = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + data[24:29]
    with pytest.raises(DataError, match="20000 x 20000 is over the limit"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photograph_is_shrunk_as_it_is_read():
    data = bytearray(saved(Image.new("L", (16, 16)), "JPEG"))
    size_at = data.index(b"\xff\xc0") + 5
    data[size_at : size_at + 4] = struct.pack(">HH", 12240, 16320)
    assert decode(bytes(data), at_least=224).size == (2040, 1530)


def test_shrinking_keeps_twice_the_wanted_size():
    assert decode(saved(Image.new("RGB", (800, 400)), "JPEG"), at_least=51).size == (400, 200)


@pytest.mark.parametrize(
    ("shape", "resized", "corner"), [((48, 64), (21, 16), (2, 0)), ((48, 20), (16, 38), (0, 11))]
)
def test_crop_is_the_shorter_side_then_the_centre(shape, resized, corner):
    image = Image.fromarray(NOISE[: shape[0], : shape[1]])
    expected = image.resize(resized, Image.Resampling.BILINEAR).crop(
        (*corner, corner[0] + 16, corner[1] + 16)
    )
    np.testing.assert_allclose(resize(image, 16, "crop"), np.asarray(expected, int), atol=1)


@pytest.mark.parametrize("mode", ["squash", "crop"])
@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (3, 700)])
def test_any_shape_becomes_square(size, mode):
    pixels = resize(Image.new("RGB", size, (9, 8, 7)), 32, mode)
    assert pixels.dtype == np.uint8
    np.testing.assert_array_equal(pixels, np.broadcast_to([9, 8, 7], (32, 32, 3)))
