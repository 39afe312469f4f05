"""The point of the field: a cue that helps in the sources and misleads in the target."""

import flax.linen as nn
import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.algorithms import ERM, VREx


class Colour(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(4)(x.mean((1, 2)))


def write_domain(folder, cue_holds, rng):
    """Red tells the label 80% of the time everywhere. Green tells it `cue_holds` of the time."""
    for n in range(600):
        label = n % 2
        red, green = (label ^ (n // 2 % 10 >= 8)), label ^ (n // 20 >= 30 * cue_holds)
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        pixels = np.array([200 * red, 200 * green, 100]) + rng.integers(0, 20, (2, 2, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / str(label) / f"{n}.png")


@pytest.mark.full
def test_vrex_ignores_a_cue_that_erm_follows(tmp_path):
    rng = np.random.default_rng(0)
    for name, cue_holds in dict(a=1.0, b=0.8, flipped=0.1).items():
        write_domain(tmp_path / "data" / name, cue_holds, rng)
    dgjax.register_backbone("red_green", Colour)
    data = dgjax.load_data(tmp_path / "data", target="flipped", image_size=8)
    # Source validation prefers the cue, so both keep their last step.
    shared = dict(
        backbone="red_green", steps=300, batch_size=256, lr=0.01, augmentation="none", selection="last"
    )
    erm, vrex = (
        dgjax.evaluate(dgjax.fit(each, data, tmp_path), data.target)["accuracy"]
        for each in (ERM(**shared), VREx(**shared, penalty_weight=100, anneal_steps=50))
    )
    assert erm < 0.3 and vrex > 0.7
