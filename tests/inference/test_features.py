import dataclasses
import os
import shutil

import numpy as np
import pytest

import dgjax
from dgjax.algorithms import ERM
from dgjax.inference import features, passes
from tests.support import QUICK


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    return dgjax.fit(ERM(**QUICK | dict(steps=1)), data, tmp_path_factory.mktemp("features"))


@pytest.fixture
def met(tmp_path, monkeypatch):
    """An empty cache, and the number of images that each pass gave to the backbone."""
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path / "cache"))
    counts, batched = [], passes.batched

    def counting(forward, model, example, count, *rest):
        if count and "image" in example(0):
            counts.append(count)
        return batched(forward, model, example, count, *rest)

    monkeypatch.setattr(passes, "batched", counting)
    return counts


@pytest.mark.parametrize("pixel_range", [None, "0,4095"])
def test_an_image_meets_the_backbone_once(model, folder, met, pixel_range):
    model = dataclasses.replace(model, spec=dataclasses.replace(model.spec, pixel_range=pixel_range))
    dgjax.predict(model, folder / "d" / "bars")
    rows = dgjax.predict(model, folder / "d")
    dgjax.adapt(model, folder / "d")
    assert dgjax.predict(model, folder / "d") == rows
    assert met == [10, 20]
    logits = dgjax.embed(model, folder / "d")["logits"]
    plain = np.exp(logits).max(1) / np.exp(logits).sum(1)
    np.testing.assert_allclose([row["probability"] for row in rows], plain, atol=1e-6)


def test_a_file_that_has_changed_is_seen_again(model, folder, met, tmp_path):
    site = shutil.copytree(folder / "d" / "bars", tmp_path / "site")
    dgjax.predict(model, site)
    shutil.copy(folder / "a" / "checks" / "0.png", site / "0.png")
    dgjax.predict(model, site)
    assert met == [10, 1]


@pytest.mark.parametrize("blocked", ["", "features", "features/*"])
def test_predict_works_without_a_cache(model, folder, met, tmp_path, blocked):
    rows = dgjax.predict(model, folder / "d")
    (place,) = (tmp_path / "cache").glob(blocked) if blocked else [tmp_path / "cache"]
    shutil.rmtree(place)
    place.write_text("a file, where a folder should be")
    assert dgjax.predict(model, folder / "d") == rows


def test_beyond_its_bound_the_cache_loses_what_was_used_longest_ago(
    model, folder, met, tmp_path, monkeypatch
):
    for domain in "ab":
        dgjax.predict(model, folder / domain)
    files = sorted(tmp_path.glob("cache/features/*/*.npy"), key=os.path.getmtime)
    for age, file in enumerate(files):
        os.utime(file, (age, age))
    monkeypatch.setattr(features, "bound_in_bytes", lambda *_: 2 * files[0].stat().st_size)
    for domain in "aca":
        dgjax.predict(model, folder / domain)
    assert [file.exists() for file in files] == [True, False]
    assert met == [30] * 3


def test_a_bound_of_zero_keeps_nothing(model, folder, met, tmp_path, monkeypatch):
    monkeypatch.setenv(features.BOUND, "0")
    assert len(dgjax.predict(model, folder / "d")) == 30
    assert not (tmp_path / "cache" / "features").exists()
