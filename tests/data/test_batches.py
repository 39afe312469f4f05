import numpy as np
import pytest

from dgjax import load_data
from dgjax.data import demo
from dgjax.data.batches import Reader, draws, prefetch, training_batches, training_draws
from dgjax.data.pixels import cache, spill
from dgjax.data.pixels.augment import AUGMENTATIONS
from dgjax.runtime import storage
from tests.support import assert_identical, differ


def batches(data, groups=((0,), (1,), (2,)), read=None, **options):
    options = dict(steps=10**9, batch_size=6, seed=0) | options
    return training_batches(data.sources.train, groups, read or Reader(12, "squash"), **options)


@pytest.mark.parametrize("replacement", [True, False])
def test_batch_n_depends_on_the_seed_and_n_alone(data, replacement):
    streamed = list(prefetch(batches(data, steps=6, replacement=replacement)))
    assert_identical(batches(data, replacement=replacement)[5], streamed[5])
    assert differ(streamed[4], streamed[5]) and differ(
        batches(data, seed=1, replacement=replacement)[5], streamed[5]
    )


def test_each_column_holds_one_domain_with_its_labels(data):
    batch = batches(data)[10**8]
    assert batch["image"].dtype == np.uint8 and (batch["domain"] == [0, 1, 2]).all()
    for (row, domain), label in np.ndenumerate(batch["label"]):
        images = data.sources.train[domain]
        known = {cache.plain(images, i, 12, "squash").tobytes(): images.labels[i] for i in range(len(images))}
        assert known[batch["image"][row, domain].tobytes()] == label


def test_hosts_read_their_rows_of_one_global_batch(data):
    halves = [batches(data, rows=rows)[3]["image"] for rows in (slice(0, 3), slice(3, 6))]
    np.testing.assert_array_equal(np.concatenate(halves), batches(data)[3]["image"])


def test_a_pooled_epoch_has_each_image_once(data):
    batch = batches(data, groups=((0, 2),), batch_size=48, replacement=False)[1]
    assert len({image.tobytes() for image in batch["image"]}) == 48
    assert np.bincount(batch["domain"].ravel()).tolist() == [24, 0, 24]


def test_draws_with_replacement_are_uniform():
    counts = np.bincount(np.concatenate([draws(5, 50, 0, True)(step) for step in range(100)]))
    np.testing.assert_allclose(counts, 1000, atol=100)


def test_small_images_are_not_enlarged_before_cropping(data):
    batch = batches(data, read=Reader(16, "squash", AUGMENTATIONS["domainbed"]))[0]
    assert batch["image"].shape == (6, 3, 20, 20, 3) and (batch["frame"] == [12, 12, 1]).all()


@pytest.fixture
def two_epochs(data, monkeypatch, request):
    """Reads 24 images of 192 kB twice, checks their pixels, and returns how many it decoded."""
    calls, decode, images = [], cache.decode, data.sources.train[0]
    expected = [cache.prepare(images.read(index), "", 256, "squash") for index in range(24)]
    monkeypatch.setattr(cache, "decode", lambda *given, **named: calls.append(1) or decode(*given, **named))
    monkeypatch.setattr(spill, "RESERVE", 0)
    request.addfinalizer(cache.cache.cache_clear)

    def read(memory, disk):
        monkeypatch.setenv(cache.BOUND, str(memory))
        monkeypatch.setenv(cache.DISK_BOUND, str(disk))
        cache.cache.cache_clear()
        for index in [*range(24)] * 2:
            np.testing.assert_array_equal(cache.plain(images, index, 256, "squash"), expected[index])
        assert sum(entry.pixels.nbytes for entry in cache.cache().values()) <= memory * 2**20
        assert cache.cache().disk.size <= disk * 2**20
        return len(calls)

    return read


@pytest.mark.parametrize(
    ("memory", "disk", "decodes"), [(5, 0, 24), (1, 0, 48), (1, 4, 24), (0, 5, 24), (0, 3, 24 + 8)]
)
def test_pixels_are_decoded_once_within_the_caches_bounds(two_epochs, memory, disk, decodes):
    assert two_epochs(memory, disk) == decodes
    assert not list(storage.cache_dir("pixels").iterdir())


def test_a_nearly_full_disk_is_left_alone_with_one_warning(two_epochs, monkeypatch):
    warnings = []
    monkeypatch.setattr(spill, "RESERVE", 2**60)
    monkeypatch.setattr(spill.log, "warning", lambda *words: warnings.append(str(words)))
    assert two_epochs(1, 100) == 48
    assert len(warnings) == 1 and "DGJAX_CACHE" in warnings[0]


def test_an_image_on_the_disk_keeps_its_shape_and_aspect(monkeypatch):
    monkeypatch.setattr(spill, "RESERVE", 0)
    disk, tall = spill.Spill(1000), np.arange(30, dtype=np.uint8).reshape(5, 2, 3)
    disk.write("wide", tall.swapaxes(0, 1), 2.5)
    disk.write("tall", tall, 0.4)
    assert_identical([disk.read("wide"), disk.read("tall")], [(tall.swapaxes(0, 1), 2.5), (tall, 0.4)])


def test_the_demo_keeps_its_pretraining_digits_out_of_its_four_domains():
    counts = load_data("demo", target="screen", image_size=24).record["counts"]
    assert len(counts) == 4 and sum(counts.values()) + len(range(1797)[demo.OF_NO_DOMAIN]) == 1797
    rows = [range(1797)[digits] for _, digits in demo.DOMAINS.values()]
    assert not set(range(1797)[demo.OF_NO_DOMAIN]).intersection(row for each in rows for row in each)


def test_balanced_batches_draw_each_class_of_each_source_equally(data):
    first, second = data.sources.train[:2]
    skewed = first.take(np.append(np.flatnonzero(first.labels == 0), np.flatnonzero(first.labels == 1)[:1]))
    drawn = training_draws([skewed, second], [(0, 1)], steps=1, batch_size=5000, seed=0, balanced=True)[0]
    _, counts = np.unique(3 * drawn["domain"] + drawn["label"], return_counts=True)
    assert counts == pytest.approx([1000] * 5, abs=100)
    assert len(np.unique(drawn["row"])) == len(skewed) + len(second)
