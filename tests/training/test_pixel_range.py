"""Twelve-bit copies of a data set, with their range, train the model that the originals train."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.algorithms import ERM, Probe
from dgjax.errors import ConfigError
from dgjax.training.keys.graph import stage_of
from tests.support import QUICK, assert_identical


@pytest.fixture(scope="module")
def greys(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("greys")
    for file in folder.glob("*/*/*.png"):
        grey = np.asarray(Image.open(file).convert("L"))
        for name, values in (("8", grey), ("12", grey * np.uint16(16))):
            copy = root / name / file.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(copy)
    return root


def load(path, **options):
    return dgjax.load_data(path, target="d", image_size=12, **options)


@pytest.mark.parametrize("algorithm", [ERM(**QUICK), Probe(backbone="tiny")], ids=["pixels", "features"])
def test_the_range_reaches_training_and_the_model(greys, tmp_path, algorithm):
    dgjax.fit(
        algorithm, load(greys / "12", pixel_range="0,65535"), tmp_path
    )  # fills every cache with dark images
    plain = dgjax.fit(algorithm, load(greys / "8"), tmp_path)
    ranged = dgjax.fit(algorithm, load(greys / "12", pixel_range=(0, 4080)), tmp_path)
    assert_identical(ranged.params, plain.params)
    assert dgjax.evaluate(dgjax.load(ranged.path), greys / "12/d") == dgjax.evaluate(plain, greys / "8/d")


def test_by_default_the_model_keeps_the_range_of_its_sources(greys, tmp_path):
    model = dgjax.fit(Probe(backbone="tiny"), load(greys / "12"), tmp_path)
    assert dgjax.load(model.path).spec.pixel_range == "0,4095"


def test_an_algorithm_may_not_drop_the_range(greys, tmp_path):
    class Forgetful(ERM):
        def spec(self, task):
            return dataclasses.replace(super().spec(task), pixel_range=None)

    with pytest.raises(ConfigError, match=r"drops data\.pixel_range.*task\.spec"):
        stage_of(Forgetful(**QUICK), load(greys / "12", pixel_range="image"), tmp_path)
