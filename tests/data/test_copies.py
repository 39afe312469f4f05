import io

import numpy as np
import pytest
from PIL import Image

from dgjax.data import load_data, load_images
from dgjax.data.checking import checks
from dgjax.data.images import join
from dgjax.data.splitting import copies
from tests.data.conftest import open_catalog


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


def test_copies_saved_again_are_listed(disk):
    root = write_copies(disk)
    for _ in range(2):  # the second time from the cache
        problems = checks.all_problems(open_catalog(root), None)
        assert [(problem.path, problem.reason) for problem in problems] == [
            (f"{root}/b/x/saved.jpg", f"near-duplicate of {root}/a/x/0.png"),
            (f"{root}/b/x/twin.jpg", f"near-duplicate of {root}/b/x/20.png"),
            (f"{root}/b/y/resized.jpg", f"near-duplicate of {root}/a/y/1.png"),
        ]


def test_a_picture_and_its_copies_are_one_group_across_domains(disk):
    root = write_copies(disk)
    group = {each.path(i): each.groups[i] for each in load_images(root) for i in range(len(each))}
    assert len(set(group.values())) == 40
    assert group[f"{root}/b/x/saved.jpg"] == group[f"{root}/a/x/0.png"]


def test_a_targets_near_copies_are_not_scored(disk):
    root = write_copies(disk)
    data = load_data(root, target="b", protocol="deepdg")
    assert data.kept_out == {"b": 2}
    paths = map(data.target.path, range(len(data.target)))
    assert [path for path in paths if path.endswith("jpg")] == [f"{root}/b/x/twin.jpg"]


def test_many_copies_of_a_picture_are_all_one_group():
    saved = [scene(seed, "JPEG", quality=quality) for seed in range(12) for quality in range(40, 100, 6)]
    images = [Image.open(io.BytesIO(content)) for content in saved]
    sources = load_data(images, np.arange(120) // 10 % 2, np.arange(120) % 3).sources
    assert len(set(join([*sources.train, *sources.validation]).groups)) == 12


def test_a_shared_hash_is_not_enough(disk):
    found = open_catalog(write_copies(disk))
    sets = [images.take([2, 3]) for images in found.domains.values()]
    for images in sets:
        images.hashes[:] = 1
    assert len(copies.near(found, sets)) == 0


def test_shots_from_a_fixed_camera_are_not_copies():
    rng = np.random.default_rng(0)
    still = np.asarray(Image.open(io.BytesIO(scene(0, side=32)))) * 0.8 + 25
    shots = (still + rng.normal(0, 3, (40, 32, 32, 3))).astype(np.uint8)
    data = load_data(shots, np.arange(40) % 2, np.arange(40) // 20, target="1", protocol="deepdg")
    assert data.kept_out == {}
    assert len(set(data.sources.train[0].groups)) == 16


def test_every_pair_within_four_bits_is_proposed():
    rng = np.random.default_rng(0)
    hashes = rng.integers(0, 2**64, 5000, np.uint64)
    flips = np.array([sum(1 << int(bit) for bit in rng.permutation(64)[:4]) for _ in hashes], np.uint64)
    pairs = copies.close_pairs(np.concatenate([hashes, hashes ^ flips]))
    assert sorted(pairs.tolist()) == [[i, i + 5000] for i in range(5000)]


def test_equal_hashes_do_not_make_the_work_quadratic():
    assert len(copies.close_pairs(np.ones(2000, np.uint64))) <= 4 * 2000


def picture(content):
    return Image.open(io.BytesIO(content))


@pytest.mark.parametrize("side", [28, 96])
def test_flips_turns_and_enlargements_are_copies_and_can_be_recognised_later(disk, side):
    originals = [disk.write(f"a/{seed}.png", scene(seed, side=side)) for seed in range(10)]
    changed = [
        Image.open(file).transpose(turn) for file, turn in zip(originals, Image.Transpose, strict=False)
    ]
    changed.append(Image.open(originals[7]).resize((400, 300)))
    files = [disk.write(f"b/{i}.jpg") for i in range(8)] + [disk.write("b/new.jpg", scene(99, "JPEG", side))]
    for image, file in zip(changed, files, strict=False):
        image.save(file, quality=80)
    a, b = load_images(originals + files, ["x"] * 19, domains=["a"] * 10 + ["b"] * 9)
    assert (a.pictures[:9] == b.pictures).tolist() == [True] * 8 + [False]
    assert copies.recognised(b, copies.signatures(a)).tolist() == [True] * 8 + [False]


def test_the_search_can_be_turned_off(disk):
    assert load_data(write_copies(disk), target="b", find_copies=False).kept_out == {}


def test_shots_from_a_shaking_camera_are_not_copies_but_one_saved_again_is(disk):
    rng = np.random.default_rng(0)
    view = picture(scene(0, side=100))
    for i in range(40):
        dx, dy = rng.uniform(0, 4, 2)
        shot = np.asarray(view.transform((96, 96), Image.AFFINE, (1, 0, dx, 0, 1, dy), Image.BILINEAR))
        noisy = (shot + rng.normal(0, 3, shot.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(disk.write(f"set/{'ab'[i % 2]}/{'xy'[i // 20]}/{i}.jpg"), quality=92)
    assert load_data(disk.root / "set", target="b").kept_out == {}
    Image.open(disk.root / "set/a/x/0.jpg").save(disk.root / "set/b/x/again.png")
    assert load_data(disk.root / "set", target="b").kept_out == {"b": 1}
