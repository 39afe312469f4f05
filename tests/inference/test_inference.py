import dataclasses
import json

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import dgjax
from dgjax.algorithms import ERM, Recipe
from dgjax.data import load_images
from dgjax.data.images import join
from dgjax.errors import ConfigError, DataError, StorageError
from dgjax.inference import passes
from dgjax.main import main
from tests.algorithms.cases import small
from tests.support import QUICK, python


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    return dgjax.fit(ERM(**QUICK, batch_norm="train"), data, tmp_path_factory.mktemp("inference"))


@pytest.mark.parametrize(("batches", "more"), [(0, 1), (1, 0), (1, 1), (2, 3)])
def test_every_image_counts_once_and_ignores_its_neighbours(model, folder, batches, more):
    count = batches * passes.batch_size(model) + more
    images = join(load_images(folder)).take(np.arange(count))
    together = dgjax.predict(model, map(images.path, range(count)))
    alone = [dgjax.predict(model, images.path(i))[0] for i in range(count)]
    p = softmax(passes.embed(model, images).logits, 1)
    np.testing.assert_allclose([row["probability"] for row in alone], p.max(-1), atol=1e-5)
    np.testing.assert_allclose([row["probability"] for row in together], p.max(-1), atol=1e-5)
    assert [row["path"] for row in together] == [row["path"] for row in alone]
    right = [row["label"] == images.classes[label] for row, label in zip(alone, images.labels, strict=True)]
    scores = dgjax.evaluate(model, images)
    assert (scores["images"], scores["accuracy"]) == (count, pytest.approx(np.mean(right)))


def test_classes_are_matched_by_name(model, folder, tmp_path):
    for name in ("stripes", "zigzag"):
        (tmp_path / name).symlink_to(folder / "a" / ("stripes" if name == "stripes" else "bars"))
    right = sum(row["label"] == "stripes" for row in dgjax.predict(model, tmp_path / "stripes"))
    with pytest.raises(DataError, match="--class-map=zigzag"):
        dgjax.evaluate(model, tmp_path)
    assert right > 5 and dgjax.evaluate(model, tmp_path, class_map="zigzag=zigzag")["accuracy"] == right / 20
    (tmp_path / "stripes").unlink()
    with pytest.raises(DataError, match="No class of"):
        dgjax.evaluate(model, tmp_path, class_map="zigzag=zigzag")


def test_a_class_spelled_another_way_is_the_same_class(model, folder, tmp_path):
    for name in ("bars", "checks", "stripes"):
        (tmp_path / name.upper()).symlink_to(folder / "a" / name)
    assert dgjax.evaluate(model, tmp_path)["loss"] == dgjax.evaluate(model, folder / "a")["loss"] > 0


def test_a_bad_file_stops_predict_unless_someone_listens(model, folder, tmp_path):
    (tmp_path / "bad.png").write_text("not an image")
    paths, bad = [tmp_path / "bad.png", tmp_path / "absent.png", folder / "a" / "bars"], []
    with pytest.raises(DataError):
        dgjax.predict(model, paths)
    rows = dgjax.predict(model, paths, top_k=5, on_error=lambda path, error: bad.append(path))
    assert sorted(bad) == sorted(map(str, paths[:2])) and len(rows) == 10
    assert sum(each["probability"] for each in rows[0]["top"]) == pytest.approx(1)


def test_a_context_is_explicit(model, folder, data, tmp_path):
    algorithm = small("da_erm")
    # Every batch of the first stage holds a whole source, so its prototypes are exact means.
    embedder = dataclasses.replace(
        algorithm.embedder, batch_size=24, augmentation="none", batch_norm="frozen"
    )
    algorithm = dataclasses.replace(algorithm, embedder=embedder)
    adaptive, image = dgjax.fit(algorithm, data, tmp_path), folder / "d" / "bars" / "0.png"
    with pytest.raises(ConfigError, match="--context"):
        dgjax.predict(adaptive, image)
    with pytest.raises(ConfigError, match="takes no domain context"):
        dgjax.predict(model, image, context=folder / "d")
    prototype, source = adaptive.params["context_head"]["prototypes"][1], data.sources.train[1]
    files = [source.path(i) for i in range(len(source))]
    by_hand = adaptive.context(
        {"image": np.float32([np.asarray(Image.open(file)) for file in files]) / 255}
    ).mean(0)
    np.testing.assert_allclose(passes.context_of(adaptive, source), by_hand, atol=1e-5)
    np.testing.assert_allclose(prototype, by_hand, atol=1e-5)
    near, far = (dgjax.predict(adaptive, image, context=each)[0] for each in (folder / "d", prototype + 9))
    assert near["probability"] != far["probability"]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"classes": ["a", "b"]}, "names 2 classes, and the weights predict 3"),
        ({"classes": list("abcd")}, "names 4 classes"),
        ({"classes": list("aab")}, "all differ"),
        ({"image_size": 0}, "image_size 0"),
        ({"masks": [{}]}, "no mask0"),
    ],
)
def test_a_spec_that_does_not_fit_the_weights_is_refused(model, tmp_path, edit, reason):
    dgjax.save(model, tmp_path)
    record = json.loads((tmp_path / "spec.json").read_text())
    (tmp_path / "spec.json").write_text(json.dumps(record | {"spec": record["spec"] | edit}))
    with pytest.raises(StorageError, match=reason):
        dgjax.load(tmp_path)


def test_a_model_keeps_its_range_and_reads_images_by_it(model, folder, tmp_path):
    grey = Image.open(folder / "a/bars/0.png").convert("L")
    grey.save(tmp_path / "8.png")
    (tmp_path / "deep/bars").mkdir(parents=True)
    Image.fromarray(np.asarray(grey) * np.uint16(16)).save(tmp_path / "deep/bars/12.png")
    spec = dataclasses.replace(model.spec, pixel_range="0,4080")
    dgjax.save(dataclasses.replace(model, spec=spec), tmp_path / "ranged")
    ranged, (expected,) = dgjax.load(tmp_path / "ranged"), dgjax.predict(model, tmp_path / "8.png")
    assert dgjax.predict(ranged, tmp_path / "deep")[0]["probability"] == expected["probability"]
    logits = passes.embed(ranged, load_images(tmp_path / "deep")[0]).logits
    assert softmax(logits).max() == pytest.approx(expected["probability"], abs=1e-5)
    for call in (dgjax.predict, dgjax.evaluate):
        with pytest.raises(DataError, match="would see it as blank"):
            call(model, tmp_path / "deep")


def test_predict_writes_out_control_characters_and_warns_of_blanks(model, tmp_path, capsys):
    Image.new("RGB", (9, 9)).save(tmp_path / "a\x1b[2J\tb\n.png")
    (tmp_path / "bad\x1b[2J.png").write_text("no image")
    assert main(["predict", f"--model={model.path}", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert out.split("\t")[0] == rf"{tmp_path}/a\x1b[2J\tb\n.png" and out.count("\n") == 1
    assert "\x1b" not in err and r"bad\x1b[2J.png" in err and "is blank" in err


def test_predict_needs_no_cache(model, folder, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    (tmp_path / "file").touch()  # no folder can be made in it, even by root
    words = ["predict", f"--model={model.path}", "--plugin=tests/support.py", folder / "a/bars"]
    done = python("-m", "dgjax.main", *words, DGJAX_CACHE=str(tmp_path / "file"))
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 10, done.stderr


class Root(nn.Module):
    """Its features are NaN for an image that is dark in some colour."""

    @nn.compact
    def __call__(self, x, train):
        return self.param("gain", nn.initializers.ones, ()) * jnp.sqrt(x.mean((1, 2)) - 0.1)


def test_an_output_that_is_no_number_is_never_a_prediction(data, tmp_path):
    dgjax.register_backbone("root", Root, mean=(0, 0, 0), std=(1, 1, 1))
    recipe = Recipe(backbone="root", grey=False, decays=(1,))
    model = dgjax.fit(recipe, data, tmp_path)
    images = np.random.default_rng(0).integers(100, 256, (10, 12, 12, 3), np.uint8)
    images[1, ..., 0] = 0
    refused = []
    rows = dgjax.predict(model, images[:3], on_error=lambda path, error: refused.append(path))
    assert ([row["path"] for row in rows], refused) == (["images[0]", "images[2]"], ["images[1]"])
    for call in (
        lambda: dgjax.predict(model, images),
        lambda: dgjax.evaluate(model, images, ["bars"] * 10),
        lambda: dgjax.fit(recipe, dgjax.load_data(images, [0, 1] * 5, image_size=12), tmp_path),
    ):
        with pytest.raises(DataError, match=r"images\[1\] is not a finite number"):
            call()
