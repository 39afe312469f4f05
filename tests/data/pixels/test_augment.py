"""The device's augmentation against Pillow, which torchvision calls, and against torchvision itself."""

import colorsys
import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import stats

from dgjax.data.pixels import augment

RNG = np.random.default_rng(0)
PICTURE = Image.fromarray(RNG.integers(0, 256, (6, 8, 3), np.uint8)).resize(
    (40, 30), Image.Resampling.BICUBIC
)
PLANES = np.moveaxis(np.asarray(PICTURE), -1, 0) / 255
KEYS = jax.random.split(jax.random.key(0), 4000)


@pytest.mark.parametrize(("size", "flip"), [(9, False), (20, True), (48, False)])
def test_resized_crop_is_pillows(size, flip):
    canvas = np.pad(np.asarray(PICTURE), ((0, 14), (0, 4), (0, 0)), constant_values=255)
    box = jnp.array([6 / 30, 4 / 40, 24 / 30, 30 / 40])
    ours = np.moveaxis(augment.resized_crop(canvas, jnp.array([30.0, 40]), box, size, flip), 0, -1)
    theirs = np.asarray(PICTURE.crop((4, 6, 34, 30)).resize((size, size), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(255 * ours, theirs[:, ::-1] if flip else theirs, atol=1.01)


def turned(picture, turn):
    hsv = (colorsys.rgb_to_hsv(*pixel) for pixel in np.asarray(picture, float).reshape(-1, 3))
    rgb = np.array([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv])
    return Image.fromarray(rgb.round().astype(np.uint8).reshape(30, 40, 3))


def test_colour_jitter_is_pillows_in_every_order():
    factors, enhancers = (
        (1.3, 0.7, 1.25),
        (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color),
    )
    adjust = jax.jit(augment.adjust_colours)
    for order in itertools.permutations(range(4)):
        theirs = PICTURE
        for kind in order:
            theirs = turned(theirs, -0.27) if kind == 3 else enhancers[kind](theirs).enhance(factors[kind])
        ours = np.moveaxis(adjust(PLANES, jnp.array(order), jnp.array(factors), -0.27), 0, -1)
        # Pillow truncates four times, and later factors magnify the earlier errors.
        errors = abs(255 * ours - np.asarray(theirs))
        assert errors.max() < 7 and errors.mean() < 2.5


def boxes(aspect):
    return np.asarray(jax.vmap(augment.draw_box, (0, None, None))(KEYS, aspect, 0.7))


@pytest.mark.parametrize("aspect", [1.0, 1.4])
def test_boxes_follow_rejection_sampling(aspect):
    area, ratio = RNG.uniform(0.7, 1, 40_000), np.exp(RNG.uniform(np.log(3 / 4), np.log(4 / 3), 40_000))
    height, width = np.sqrt(area * aspect / ratio), np.sqrt(area * ratio / aspect)
    fits, ours = (height <= 1) & (width <= 1), boxes(aspect)
    assert (ours >= 0).all() and (ours[:, :2] + ours[:, 2:] <= 1 + 1e-6).all()
    centred = ours[:, 2] == 1
    assert centred.mean() == pytest.approx((1 - fits.mean()) ** 10, abs=0.025)
    for side, expected in zip(ours[~centred, 2:].T, (height, width), strict=True):
        assert stats.ks_2samp(side, expected[fits]).pvalue > 0.001


def test_a_panorama_falls_back_to_its_centre():
    np.testing.assert_allclose(boxes(4.0)[0], [0, 1 / 3, 1, 1 / 3], atol=1e-6)


def augmented(name):
    def one(key):
        return augment.augment(
            key, np.asarray(PICTURE), jnp.array([30, 40, 4 / 3]), 8, augment.AUGMENTATIONS[name]
        )

    return np.asarray(jax.jit(jax.vmap(one))(KEYS))


@pytest.mark.parametrize(("name", "share"), [("domainbed", 0.1), ("lrdg", 0.2), ("crop", 0)])
@pytest.mark.full
def test_share_of_grey_images(name, share):
    assert (np.ptp(augmented(name), axis=-1).max((1, 2)) < 1e-6).mean() == pytest.approx(share, abs=0.02)


def test_distribution_matches_torchvision():
    ours = augmented("domainbed")
    with np.load(pathlib.Path(__file__).with_name("recorded") / "torchvision.npz") as theirs:
        np.testing.assert_array_equal(PICTURE, theirs["picture"])
        for moment in (np.mean, np.std):  # of each pixel's each channel
            np.testing.assert_allclose(moment(ours, 0), theirs[moment.__name__], atol=0.025)


def test_colour_jitter_is_torchvisions_in_every_order():
    adjust, factors = jax.jit(augment.adjust_colours), jnp.array([1.3, 0.7, 1.25])
    with np.load(pathlib.Path(__file__).with_name("recorded") / "torchvision.npz") as theirs:
        for order, expected in zip(itertools.permutations(range(4)), theirs["jittered"], strict=True):
            ours = adjust(PLANES[:, ::5, ::5], jnp.array(order), factors, -0.27)
            np.testing.assert_allclose(ours, expected, atol=3e-4)  # its grey has 0.2989 of red
