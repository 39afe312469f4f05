"""A network with random weights gets a head that detects a red square. The map must find the square."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.algorithms.eoa import ensemble
from dgjax.algorithms.recipe.finalists import averaged
from dgjax.analysis import heat
from dgjax.model import Mask
from dgjax.nets.unet import UNet
from tests.inference.classifiers import write
from tests.inference.test_exporting import random_model, some_by_default


def imported(name, folder, size):
    write(name, folder)
    return dgjax.import_model(folder, resize="squash", image_size=size)


MODELS = {
    "resnet": lambda folder: imported("resnet", folder, 64),
    "transformer": lambda folder: imported("dinov2", folder, 56),
    "masked": lambda _: random_model(masks=(Mask("tiny"),)),
    "averaged": lambda _: averaged(random_model(cosine=True), ensemble([random_model(1), random_model(2)])),
    "mapped": lambda _: random_model(mapper=UNet(2, 1)),
}


def scene(size, random, red=None):
    """A green square that means nothing, and perhaps a red one, each centred on a place from 0 to 1."""
    image = random.integers(120, 136, (size, size, 3), np.uint8)
    for place, colour in [((0.5, 0.5), (0, 255, 0)), (red, (255, 0, 0))]:
        if place is not None:
            top, left = (round(size * (each - 0.1)) for each in place)
            image[top : top + size // 5, left : left + size // 5] = colour
    return image


@pytest.mark.parametrize("kind", some_by_default(MODELS, "transformer", "masked"))
def test_the_map_peaks_on_the_evidence_and_not_on_a_distractor(kind, tmp_path):
    model = MODELS[kind](tmp_path)
    if model.spec.backbone == "tiny":
        model = dataclasses.replace(model, spec=dataclasses.replace(model.spec, image_size=40))
    size = model.spec.image_size
    random = np.random.default_rng(0)
    places = [(0.12, 0.7), (0.85, 0.15), (0.7, 0.88)]
    images = [scene(size, random, place) for place in (places + [None] * 3) * 8]
    inner = dgjax.embed(model, images)
    features = inner["features"] * inner["masks"]
    wanted = np.tile([1, 1, 1, -1, -1, -1], 8)
    kernel = np.zeros_like(model.params["head"]["kernel"])
    kernel[:, 0] = np.linalg.lstsq(features - features.mean(0), wanted, rcond=0.02)[0]
    head = {"kernel": kernel, "bias": np.zeros(kernel.shape[1], "f")}
    model = dataclasses.replace(model, params=model.params | {"head": head})
    for place in places:
        found = heat.heat_map(model, scene(size, random, place), 0, 1, {})
        peak = (np.array(np.unravel_index(found.argmax(), found.shape)) + 0.5) / len(found)
        assert abs(peak - place).max() < 0.17  # the square reaches 0.1, and a cell up to 0.07 more
    spots = [heat.heat_map(model, scene(size, random, place), 0, 1, {}).max() for place in places]
    plain = random.integers(120, 136, (size, size, 3), np.uint8)
    assert heat.heat_map(model, plain, 0, 1, {}).max() < min(spots) / 5


def test_an_overlay_is_red_only_where_the_map_is_high():
    found = np.zeros((8, 8))
    found[1, 6] = 5
    found[6, 1] = -9
    grey = Image.new("RGB", (80, 80), "grey")
    redness = np.ptp(np.asarray(heat.overlay(grey, found)), axis=2)
    assert redness[15, 65] > 150 and not redness[40:].any() and not redness[:, :40].any()
    assert np.ptp(np.asarray(heat.overlay(grey, found / 100)), axis=2).max() < 15
