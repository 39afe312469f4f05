import collections

import numpy as np
import pytest

import dgjax
from benchmarks.sites import __main__ as sites
from benchmarks.sites import choice, folds, labels
from dgjax.algorithms import ERM, Recipe
from dgjax.model.linear import Examples
from dgjax.runtime import storage
from tests.support import QUICK


@pytest.mark.full
def test_a_record_has_what_the_tables_read(data, tmp_path):
    found = sites.measure(ERM(**QUICK, batch_norm="train"), data, [data.sources.train[0]], tmp_path)
    for part in sites.tables.FINE_TUNED.values():
        assert found[part]["images"] == 24 and 0 < found[part]["balanced_accuracy"] <= 1
    assert found["foreign"]["a"] <= 0.05


def domain(offset):
    classes = np.arange(120) % 2
    noise = np.random.default_rng(offset).normal(size=(120, 8)) / 4
    return Examples((noise + np.outer(classes + offset, np.eye(8)[0]) + 1).astype("f"), classes), np.arange(
        120
    )


def test_picked_labels_undo_an_offset_and_the_table_shows_it(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "SAMPLES", 2)
    record = labels.measure([domain(0), domain(4)], 1, {"picked": 1, "random": 1})
    storage.write_record(tmp_path / "toy" / "1.json", "site_labels", labels.VERSION, record)
    figures = {title: float(cell) for title, cell, _ in labels.table(tmp_path)[1:]}
    assert figures["Accuracy before, %"] < 60
    assert figures["Accuracy after, %"] > 90
    assert figures["Draws that lost over 2 points, %"] == 0


def test_the_folds_find_that_shift_undoes_an_offset_and_spares_the_sources():
    gains, shares = collections.defaultdict(list), collections.defaultdict(list)
    folds.measure({name: [domain(0), domain(2), domain(4)] for name in "ab"}, gains, shares)
    assert np.mean(gains["As it is", "shift"]) > 10
    assert not any(gains["Own sources", "shift"])


@pytest.mark.full
def test_the_recipes_score_is_that_of_evaluate(data, tmp_path):
    recipe = Recipe(backbone="tiny", decays=(0.1, 10.0))
    found = choice.measure(recipe, data, tmp_path)
    expected = dgjax.evaluate(dgjax.fit(recipe, data, tmp_path), data.target)["balanced_accuracy"]
    assert found["recipe"] == found["heads alone"] == pytest.approx(expected)
