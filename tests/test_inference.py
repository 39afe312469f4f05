import math

import numpy as np
import pytest

import dgjax
from dgjax import inference
from dgjax.algorithms import ERM
from dgjax.errors import ConfigError, DataError
from tests.algorithms.cases import small
from tests.support import QUICK


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    return dgjax.fit(ERM(**QUICK, batch_norm="train"), data, tmp_path_factory.mktemp("inference"))


def test_score():
    score = inference.score(np.log([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]]), np.array([0, 1, 1, -1]))
    assert (score.images, score.accuracy) == (4, 0.5)
    assert score.loss == pytest.approx(-math.log(0.9 * 0.1 * 0.7) / 3)
    assert score.entropy == pytest.approx((0.325083 + 0.610864) / 2, rel=1e-5)
    assert score.calibration_error == pytest.approx((0.4 + 0.2) / 2)


@pytest.mark.parametrize("count", [1, 16, 17])
def test_every_image_counts_once_and_ignores_its_neighbours(model, data, count):
    images = data.target.take(np.arange(count))
    alone = [dgjax.predict(model, images.path(i))[0] for i in range(count)]
    p = np.exp(inference.log_softmax(inference.embed(model, images).logits))
    np.testing.assert_allclose([row["probability"] for row in alone], p.max(-1), atol=1e-5)
    right = [row["label"] == images.classes[label] for row, label in zip(alone, images.labels, strict=True)]
    scores = dgjax.evaluate(model, images)
    assert (scores["images"], scores["accuracy"]) == (count, pytest.approx(np.mean(right)))


def test_classes_are_matched_by_name(model, folder, tmp_path):
    for name in ("stripes", "zigzag"):
        (tmp_path / name).symlink_to(folder / "a" / ("stripes" if name == "stripes" else "bars"))
    right = sum(row["label"] == "stripes" for row in dgjax.predict(model, tmp_path / "stripes"))
    assert right > 5 and dgjax.evaluate(model, tmp_path)["accuracy"] == right / 20
    (tmp_path / "stripes").unlink()
    with pytest.raises(DataError, match="No class of"):
        dgjax.evaluate(model, tmp_path)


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
    adaptive, image = dgjax.fit(small("da_erm"), data, tmp_path), folder / "d" / "bars" / "0.png"
    with pytest.raises(ConfigError, match="--context"):
        dgjax.predict(adaptive, image)
    with pytest.raises(ConfigError, match="takes no domain context"):
        dgjax.predict(model, image, context=folder / "d")
    prototype = adaptive.params["context_head"]["prototypes"][1]
    np.testing.assert_allclose(
        prototype, inference.context_of(adaptive, data.sources.train[1]), rtol=0.3, atol=0.05
    )
    near, far = (dgjax.predict(adaptive, image, context=each)[0] for each in (folder / "d", prototype + 9))
    assert near["probability"] != far["probability"]
