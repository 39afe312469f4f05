import io

import numpy as np
from PIL import Image

from dgjax.data import load, similar


def scene(seed, kind="PNG", side=96, **options):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    Image.fromarray(coarse).resize((side, side)).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def write_copies(disk):
    """Two domains. Of b's images, two are a's saved again, and one has a twin in b itself."""
    for seed in range(40):
        disk.write(f"set/{'ab'[seed // 20]}/{'xy'[seed % 2]}/{seed}.png", scene(seed))
    disk.write("set/b/x/saved.jpg", scene(0, "JPEG", quality=50))
    disk.write("set/b/y/resized.jpg", scene(1, "JPEG", side=200))
    disk.write("set/b/x/twin.jpg", scene(20, "JPEG"))
    return disk.root / "set"


def test_copies_saved_again_are_found_across_domains(disk):
    root = write_copies(disk)
    found, _ = load.open_catalog(root)
    problems = similar.across(found, [[images] for images in found.domains.values()])
    assert [(problem.path, problem.reason) for problem in problems] == [
        (f"{root}/b/x/saved.jpg", f"near-duplicate of {root}/a/x/0.png"),
        (f"{root}/b/y/resized.jpg", f"near-duplicate of {root}/a/y/1.png"),
    ]


def test_a_shared_hash_is_not_enough(disk):
    found, _ = load.open_catalog(write_copies(disk))
    found.traits["phash"] = 1
    domains = [[images.take(slice(2, 4))] for images in found.domains.values()]
    assert similar.across(found, domains) == []


def test_every_pair_within_four_bits_is_proposed():
    rng = np.random.default_rng(0)
    looks = rng.integers(0, 2**64, 5000, np.uint64)
    flips = np.array([sum(1 << int(bit) for bit in rng.permutation(64)[:4]) for _ in looks], np.uint64)
    pairs = similar.close_pairs(np.concatenate([looks, looks ^ flips]), np.repeat([0, 1], 5000))
    assert sorted(pairs.tolist()) == [[i, i + 5000] for i in range(5000)]


def test_equal_hashes_do_not_make_the_work_quadratic():
    assert len(similar.close_pairs(np.ones(2000, np.uint64), np.arange(2000) % 2)) <= 4 * 2000


def test_training_and_the_data_verb_tell_of_them(disk, warned):
    root = write_copies(disk)
    load.load_data(root, target="a")
    assert any("flatters" in text and text.count("near-duplicate of") == 2 for text in warned)
    assert sum("near-duplicate" in p.reason for p in load.all_problems(*load.open_catalog(root))) == 2
