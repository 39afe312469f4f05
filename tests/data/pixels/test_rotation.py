"""The augmentations for slides, scans and satellite images."""

import jax
import numpy as np
import pytest
from scipy import ndimage

from dgjax.data.pixels.augment import AUGMENTATIONS, STAINS, augment, restain, rotate

IMAGE = np.random.default_rng(0).uniform(0.1, 1, (3, 9, 9)).astype(np.float32)


@pytest.mark.parametrize("degrees", [0, 33, 90, 200])
def test_rotation_is_scipys(degrees):
    expected = ndimage.rotate(IMAGE, degrees, (1, 2), reshape=False, order=1, mode="mirror")
    np.testing.assert_allclose(rotate(IMAGE, np.radians(degrees), 1.0), expected, atol=1e-5)


def test_shrinking_by_two_puts_the_whole_image_in_the_middle():
    np.testing.assert_allclose(rotate(IMAGE, 0.0, 2.0)[:, 2:7, 2:7], IMAGE[:, ::2, ::2], atol=1e-6)


def test_each_stain_is_scaled_alone():
    def colour(haematoxylin, eosin):
        return np.exp(-haematoxylin * STAINS[0] - eosin * STAINS[1])[:, None, None]

    found = restain(colour(0.8, 0.5), np.array([1.25, 1, 1]), np.array([0, -0.1, 0]))
    np.testing.assert_allclose(found, colour(1.0, 0.4), atol=1e-5)


def test_a_mark_at_the_top_goes_anywhere_round_the_centre():
    canvas = np.full((16, 16, 3), 255, np.uint8)
    canvas[3:6, 7:9] = 0
    frame = np.array([16, 16, 1], np.float32)
    draw = jax.jit(jax.vmap(lambda key: augment(key, canvas, frame, 16, AUGMENTATIONS["stain"])))
    images = np.asarray(draw(jax.random.split(jax.random.key(0), 200)))
    y, x = np.divmod(images.sum(-1).reshape(200, -1).argmin(1), 16)
    assert images.min() >= 0 and images.max() <= 1
    assert np.bincount(2 * (y > 7) + (x > 7), minlength=4).min() > 30


@pytest.mark.full
def test_a_zoom_keeps_the_subject_and_changes_its_size():
    canvas = np.full((40, 40, 3), 255, np.uint8)
    canvas[16:24, 16:24] = 0
    frame = np.array([40, 40, 1], np.float32)
    draw = jax.jit(jax.vmap(lambda key: augment(key, canvas, frame, 32, AUGMENTATIONS["stain_zoom"])))
    dark = np.asarray(draw(jax.random.split(jax.random.key(0), 200))).mean(-1) < 0.3
    areas = dark[:, 6:26, 6:26].sum((1, 2))
    assert dark[:, 16, 16].all() and areas.max() > 8 * areas.min()
