"""Ranges, blank images, very large images, and files that change during a run."""

import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from dgjax.data import load_data, sheet
from dgjax.data.checking import checks
from dgjax.data.images import Images, with_range
from dgjax.data.pixels import budget, cache
from dgjax.data.pixels.decode import decode
from dgjax.errors import ConfigError, DataError
from dgjax.runtime import ranges
from tests.data.conftest import open_catalog
from tests.support import python

LEVELS = np.arange(256).reshape(16, 16)
TWELVE_BITS = np.rint(LEVELS * 4095 / 255).astype(np.uint16)


def png(values):
    return imagecodecs.png_encode(np.ascontiguousarray(values))


@pytest.mark.parametrize("setting", ["0,4095", (0, 4095), "image"])
@pytest.mark.parametrize("encode", [png, imagecodecs.tiff_encode])
@pytest.mark.parametrize("values", [TWELVE_BITS, np.dstack([TWELVE_BITS] * 3)], ids=["grey", "rgb"])
def test_a_range_says_what_is_black_and_white(values, encode, setting):
    assert np.max(decode(encode(values))) <= 16
    picture = decode(encode(values), pixel_range=ranges.parse(setting))
    np.testing.assert_array_equal(picture, np.dstack([LEVELS] * 3))


def test_a_range_leaves_8_bits_alone():
    for encode in (png, imagecodecs.tiff_encode):
        picture = decode(encode(LEVELS.astype(np.uint8)), pixel_range="0,40")
        np.testing.assert_array_equal(picture.convert("L"), LEVELS)


@pytest.mark.parametrize("setting", ["4095", 4095, "9,1", "0,inf", "0,nan", "auto", (1, 2, 3)])
def test_a_bad_range_is_refused(setting):
    with pytest.raises(ConfigError, match="such as 0,4095"):
        ranges.parse(setting)


def test_the_cache_keeps_ranges_apart():
    dark = Images.from_bytes("a", ["x"], [png(TWELVE_BITS)], [0])
    bright = with_range(dark, "0,4095")
    assert [cache.plain(each, 0, 16, "squash").max() for each in (dark, bright)] == [16, 255]
    assert [cache.shrunk(each, 0, 16).pixels.max() for each in (dark, bright)] == [16, 255]
    assert with_range(bright, None).fingerprint == dark.fingerprint != bright.fingerprint


def test_blank_and_dark_images_and_mixed_ranges_are_reported(disk):
    disk.fill(domains="ab")
    blank = disk.write("set/a/cat/blank.png", png(np.full((8, 8), 200, np.uint8)))
    dark = disk.write("set/b/cat/dark.png", png(TWELVE_BITS))
    first, second = checks.all_problems(open_catalog(disk.root / "set"), None)
    assert first.path == str(blank) and "blank" in first.reason
    assert second.path == str(dark) and "pixel_range to the sensor's range, such as 0,4095" in second.reason
    disk.write("set/b/cat/float.tif", imagecodecs.tiff_encode(np.float32(LEVELS / 255)))
    assert "0 to 1 and 0 to 65535" in checks.all_problems(open_catalog(disk.root / "set"), None)[2].reason


def sensor(low, high, dtype=np.uint16, seed=0):
    images = np.random.default_rng(seed).uniform(low, high, (20, 8, 8))
    images[:, 0, :2] = low, high
    return images.astype(dtype)


def write_sensors(disk, *domains):
    for name, images in zip("abc", domains, strict=False):
        for i, image in enumerate(images):
            disk.write(f"set/{name}/{'xy'[i % 2]}/{i}.tif", imagecodecs.tiff_encode(image))
    return disk.root / "set"


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ([sensor(100, 3000)], "0,4095"),
        ([sensor(0, 16383)], "0,16383"),
        ([sensor(0, 60000)], None),
        ([sensor(0, 1, np.float32)], None),
        ([sensor(0, 4000, np.float32)], "0,4095"),
        ([sensor(-1000, 400, np.int16), sensor(-1000, 900, np.int16, 1)], "-1000,900"),
        ([sensor(29000, 31000)], "29000,31000"),
        ([[*sensor(0, 4000), sensor(0, 65535)[0]]], "0,4095"),
        ([sensor(0, 4000), sensor(0, 60000, seed=1)], "image"),
    ],
)
def test_the_sources_choose_a_range_in_which_they_can_be_seen(disk, sources, expected):
    loaded = load_data(write_sensors(disk, *sources)).sources
    assert loaded.pixel_range == expected
    assert all(np.ptp(cache.plain(each, 0, 8, "squash")) > 128 for each in loaded.train)


def test_the_target_has_no_say_in_the_range_and_must_be_visible_in_it(disk):
    root = write_sensors(disk, sensor(0, 4000), sensor(0, 16000, seed=1), sensor(0, 100, seed=2))
    data = load_data(root, sources="a", target="b")
    assert data.sources.pixel_range == data.target.pixel_range == "0,4095"
    assert data.record == load_data(root, sources="b", target="a").record
    with pytest.raises(DataError, match=r"Target c would be blank.* 0 to 100\. Set data\.pixel_range"):
        load_data(root, sources="a", target="c")


def test_a_newline_in_a_class_name_is_drawn():
    def drawn(name):
        return sheet.draw_sheet([Images.from_bytes("a\nb", [name], [png(TWELVE_BITS)], [0])])

    assert drawn("two\nlines").tobytes() == drawn(r"two\nlines").tobytes()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "I;16"])
def test_shrinking_by_tiles_is_shrinking_the_whole(mode, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (70, 2100, 4), np.uint8)
    image = Image.fromarray(noise[..., 0] * np.uint16(257)) if mode == "I;16" else Image.fromarray(noise)
    image.convert(mode).save(buffer := io.BytesIO(), "PNG", compress_level=0)
    whole = decode(buffer.getvalue())
    monkeypatch.setattr(budget, "WHOLE", 1000)
    monkeypatch.setattr("dgjax.data.pixels.raster._SHRUNK", 16_000)
    np.testing.assert_array_equal(decode(buffer.getvalue(), at_least=8), whole.reduce(3))


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.full
def test_large_images_take_turns_and_are_not_copied(tmp_path):
    side, packer = 8000, zlib.compressobj(1)
    rows = b"".join(packer.compress(b"\0" + b"\x80\x80" * side) for _ in range(side)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 16, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )
    program = f"""
from concurrent.futures import ThreadPoolExecutor
from dgjax.data.pixels.cache import prepare
content = open({str(tmp_path / "a.png")!r}, "rb").read()
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
print(*ThreadPoolExecutor(2).map(lambda _: prepare(content, "", 8, "squash").min(), "ab"))
print(peak() - before)"""
    *greys, kilobytes = python("-c", program).stdout.split()
    assert greys == ["128"] * 2 and int(kilobytes) < 230_000  # each is 128 MB


def test_an_image_that_cannot_fit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(budget, "MAX_BYTES", 500)
    with pytest.raises(DataError, match=r"16 x 16 in this format takes .* shrink it"):
        decode(png(TWELVE_BITS))
