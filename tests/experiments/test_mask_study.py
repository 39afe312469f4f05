import math

import jax
import numpy as np
import pytest

from benchmarks.masks import study, table, variants
from benchmarks.masks.frozen import restyle
from benchmarks.masks.variants import Rows, Variant
from dgjax import storage

HEAD = {"kernel": np.eye(2, dtype="f4"), "bias": np.zeros(2, "f4")}


def test_a_budget_charges_for_the_distance_of_each_images_keep_rate():
    layer = {"kernel": np.ones((1, 2), "f4")}
    # Keep rates of 1/2 and 1/4. With no features, the cross-entropy is log 2 under any mask.
    rows = Rows(np.zeros((2, 2), "f4"), np.array([[0], [math.log(3)]], "f4"), np.zeros(2, int))
    value = variants.loss(Variant("mask", "labels", 0.5), layer, HEAD, rows, np.eye(2), jax.random.key(0))
    assert value == pytest.approx(math.log(2) + 10 * (0 + 1 / 16) / 2)


@pytest.mark.parametrize(
    ("variant", "accuracy"),
    [
        (Variant("head", "labels"), 0.5),
        (Variant("wide head", "labels"), 1),
        (Variant("mask", "labels"), 1),
        (Variant("mask", "agreement"), 0.5),
    ],
)
def test_only_labels_and_the_generators_backbone_together_mend_a_blind_base(variant, accuracy):
    labels = np.arange(20) % 2
    rows = Rows(np.tile(np.float32([2, 1]), (20, 1)), 5 * np.eye(2, dtype="f4")[labels], labels)
    layer = variants.fit(variant, HEAD, rows, None, [rows], seed=0)
    assert variants.correct(variant, layer, HEAD, rows).mean() == accuracy


def test_a_restyled_image_is_taught_the_prediction_for_its_clean_one():
    zeros = np.zeros(4, int)
    clean = Rows(np.tile(np.float32([4, 1]), (4, 1)), np.tile(np.float32([5, 0]), (4, 1)), zeros)
    restyled = Rows(np.tile(np.float32([1, 4]), (4, 1)), np.tile(np.float32([0, 5]), (4, 1)), zeros)
    for taught in (False, True):
        variant = Variant("head", "agreement", restyled=taught)
        layer = variants.fit(variant, HEAD, clean, restyled, [restyled], seed=0)
        assert variants.correct(variant, layer, HEAD, restyled).all() == taught


def test_restyling_changes_the_colours_of_a_shape_but_not_its_place():
    image = np.zeros((16, 16, 3), "f4")
    image[4:12, 4:12] = 1
    styled = np.asarray(restyle(image))
    assert 0 <= styled.min() < styled.max() <= 1
    assert np.abs(styled - image).mean() > 0.1
    assert np.ptp(styled[5:11, 5:11], (0, 1)).max() < 1e-5 > np.ptp(styled[:3], (0, 1)).max()
    assert np.abs(styled[8, 8] - styled[0, 0]).max() > 0.1


def test_the_table_averages_a_cells_bases_and_pairs_on_the_variants_seeds(tmp_path):
    def keep(part, seed, *outcomes):
        each = [{"variant": name, "domain": "d", "images": 4, "correct": bits} for name, bits in outcomes]
        record = {"part": part, "seed": seed, "protocol": "deepdg", "data": {"counts": {}}, "outcomes": each}
        storage.write_record(tmp_path / f"{part}{seed}.json", study.KIND, study.VERSION, record)

    keep("targets", 0, ("control", "80"))  # 1000
    keep("targets", 1, ("control", "f0"))
    keep("new_source", 0, ("new", "c0"), ("new", "e0"))  # 1100 and 1110
    found = table.read(tmp_path)
    assert table.accuracy(found["new", "targets"]) == "62.5"
    assert table.against(found["new", "targets"], found["control", "targets"]).startswith("+37.5 (")
