import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from dgjax.data.images import Images
from dgjax.data.pixels import cache
from dgjax.data.pixels.decode import resize
from dgjax.errors import ConfigError
from dgjax.runtime import resizing


def test_padding_is_pillows():
    random = np.random.default_rng(0)
    for height, width in random.integers(8, 90, (200, 2)):
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        expected = ImageOps.pad(image, (14, 14), Image.Resampling.BILINEAR)
        np.testing.assert_array_equal(resize(image, 14, "pad"), expected)


def test_a_thin_strip_keeps_a_row():
    assert resize(Image.new("RGB", (900, 1), "white"), 8, "pad").any(axis=(1, 2)).sum() == 1


def test_random_crops_are_drawn_from_the_padded_square():
    Image.new("RGB", (80, 20), "white").save(file := io.BytesIO(), "PNG")
    images = Images.from_bytes("a", ["x"], [file.getvalue()], [0])
    assert cache.shrunk(images, 0, 16, "squash").pixels.all()
    pixels, aspect = cache.shrunk(images, 0, 16, "pad")
    assert aspect == 1 and pixels[..., 0].tolist() == [[0] * 16] * 6 + [[255] * 16] * 4 + [[0] * 16] * 6


def test_padding_takes_no_share():
    assert str(resizing.parse("pad:bicubic:whole")) == "pad:bicubic:whole"
    with pytest.raises(ConfigError, match="resize mode"):
        resizing.parse("pad:0.875")
