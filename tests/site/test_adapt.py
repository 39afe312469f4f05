import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import dgjax
from dgjax.algorithms import ERM, Refit
from dgjax.errors import ConfigError, DataError
from dgjax.experiments import run
from dgjax.main import main
from dgjax.model import linear, normalise
from dgjax.model.linear import Examples
from dgjax.site import adapting, methods
from tests.experiments.records import command
from tests.support import CLASSES, QUICK, ROOT, assert_identical, differ

MEANS = 4 * np.eye(3, dtype="f")
HEAD = {"kernel": MEANS.T, "bias": np.zeros(3, "f")}


def cloud(counts, offset=0.0):
    labels = np.repeat(range(3), counts)
    noise = np.random.default_rng(len(labels)).normal(size=(len(labels), 3))
    return Examples((MEANS[labels] + noise + offset).astype("f"), labels)


def accuracy(head, site):
    return np.mean(linear.logits(head, site.features).argmax(1) == site.labels)


@pytest.fixture(scope="module")
def erm(data, tmp_path_factory):
    return dgjax.fit(ERM(**QUICK, batch_norm="train"), data, tmp_path_factory.mktemp("adapting"))


def test_an_unsure_head_centres_the_site_and_a_sure_one_keeps_its_class_shares():
    bank, moved, skewed = cloud([200] * 3), cloud([100] * 3, np.array([5, 0, 0])), cloud([280, 10, 10])
    unsure = {name: array / 1000 for name, array in HEAD.items()}
    assert accuracy(HEAD, moved) < 0.6 and accuracy(methods.shift(unsure, bank, moved.features), moved) > 0.97
    assert accuracy(methods.shift(HEAD, bank, skewed.features), skewed) > accuracy(HEAD, skewed) - 0.01


@pytest.mark.parametrize("bank", [cloud([50] * 3), None])
def test_five_labels_a_class_undo_a_shift(bank):
    offset = np.array([5, 0, 0])
    head = methods.with_labels({k: v / 10 for k, v in HEAD.items()}, bank, cloud([5] * 3, offset))
    assert accuracy(head, cloud([100] * 3, offset)) > 0.85  # from under 0.6


def test_prototypes_by_hand():
    z = np.float32([[4, 3], [0, 2]])
    head = methods.prototypes({"kernel": np.eye(2, dtype="f"), "bias": np.zeros(2, "f")}, z)
    templates = np.array([[3, 0], [1, 10**0.5]]) / 10**0.5  # (1, 0) + (0.8, 0.6), and (0, 1) twice
    scale = (1 + 2) / abs(np.diff(z @ templates)).sum()
    np.testing.assert_allclose(head["kernel"], (np.eye(2) + scale * templates) / 2, atol=1e-5)


def test_batch_norm_moves_halfway_to_the_sites_statistics(erm, data):
    images = np.random.default_rng(0).integers(0, 256, (32, 12, 12, 3), np.uint8)
    kernel = erm.params["encoder"]["network"]["module"]["conv"]["kernel"]
    layout = ("NHWC", "HWIO", "NHWC")
    maps = jax.lax.conv_general_dilated(normalise("tiny", images), kernel, (1, 1), "SAME", None, None, layout)
    adapted = dgjax.adapt(erm, images, method="batch_norm")
    old, new = (model.stats["encoder"]["network"]["module"]["norm"] for model in (erm, adapted))
    for name, site in dict(mean=maps.mean((0, 1, 2)), var=maps.var((0, 1, 2))).items():
        np.testing.assert_allclose(new[name], (old[name] + site) / 2, rtol=1e-4, atol=1e-5)
    assert_identical(adapted.params, erm.params)


def test_the_verb_infers_labels_and_never_touches_the_original(erm, folder, tmp_path, capsys, caplog):
    def adapt(site, out, *more):
        return main(["adapt", f"--model={erm.path}", str(site), f"--out={out}", "--json", *more])

    (flat := tmp_path / "flat").mkdir()
    for file in (folder / "d").glob("*/*.png"):
        shutil.copy(file, flat / f"{file.parent.name}{file.name}")
    before = {file: file.read_bytes() for file in (tmp_path / erm.path).iterdir()}
    cases = {"shift": [flat], "labels": [folder / "d"], "prototypes": [folder / "d", "--method=prototypes"]}
    for method, (site, *more) in cases.items():
        assert adapt(site, tmp_path / method, *more) == 0
        assert json.loads(capsys.readouterr().out)["method"] == method
        assert "This model uses the target" in (tmp_path / method / "card.md").read_text()
        model = dgjax.load(tmp_path / method)
        assert differ(model.params["head"]["bias"], erm.params["head"]["bias"])
        assert dgjax.evaluate(model, folder / "d")["labels_seen"] == 30 * (method == "labels")
    assert "saw the labels of 30" in caplog.text
    assert adapt(flat, erm.path, "--overwrite") == adapt(flat, tmp_path / "labels") == 2
    assert adapt(flat, tmp_path / "labels", "--overwrite") == 0
    assert before == {file: file.read_bytes() for file in (tmp_path / erm.path).iterdir()}
    (flat / "broken.png").write_bytes(b"not an image")
    assert (adapt(flat, tmp_path / "new"), adapt(flat, tmp_path / "new", "--skip-unreadable")) == (2, 0)


def test_a_prediction_does_not_depend_on_its_neighbours(erm, data):
    model = dgjax.adapt(erm, data.target, method="unlabelled")
    together = dgjax.predict(model, data.target)
    alone = dgjax.predict(model, data.target.take([5]))[0]
    assert alone == together[5] | {"probability": pytest.approx(together[5]["probability"], abs=1e-6)}
    assert not any(row["unfamiliar"] for row in together)


def test_refusals(erm, data):
    bare, target = dataclasses.replace(erm, reference=None), data.target
    assert dgjax.adapt(bare, target, method="unlabelled").card["adapted"]["method"] == "prototypes"
    images = np.random.default_rng(0).integers(0, 256, (15, 12, 12, 3), np.uint8)
    for model, arguments, method, message in [
        (erm, [images], "auto", "Too few images to adapt to: 15"),
        (erm, [images[[0] * 20]], "auto", "1 that differ"),
        (erm, [images], "labels", "have no labels"),
        (erm, [images, ["bars"] * 15], "auto", "none is labelled checks, stripes"),
        (bare, [target.take(target.labels > 0)], "auto", "none is labelled bars"),
        (erm, [images, [*CLASSES, "dots", "dots"] * 3], "auto", "no class dots"),
        (erm, [images, CLASSES * 5], "shift", "reads no labels"),
        (bare, [target], "shift", "no features of its sources"),
        (erm, [target], "centre", "method 'centre'"),
        (dgjax.adapt(erm, target), [target], "auto", "adapted already"),
    ]:
        with pytest.raises((ConfigError, DataError), match=message):
            dgjax.adapt(model, *arguments, method=method)


def test_a_method_on_an_adapted_base_is_labelled_too(erm, data, tmp_path):
    result = run.run(Refit(base=dgjax.adapt(erm, data.target), steps=1, batch_size=8), data, tmp_path)
    assert "adapted to 24 labelled images" in result["uses_target"]


def test_a_sweep_scores_every_image_and_none_whose_label_it_saw(folder, tmp_path, capsys, monkeypatch):
    seen, judge = [], adapting.passes.judge

    def checked(model, images, *arguments, **constants):
        labelled = model.card.get("adapted", {}).get("labelled", ())
        assert not {f"{digest:016x}" for digest in images.digests.tolist()} & set(labelled)
        seen.extend(images.digests.tolist() if labelled else ())
        assert len(labelled) in (0, 2 * len(CLASSES))
        return judge(model, images, *arguments, **constants)

    monkeypatch.setattr(adapting.passes, "judge", checked)
    words = ["sweep", f"--config={ROOT}/tests/experiments/tiny_config.py", f"--config.data.root={folder}"]
    words += [
        f"--workdir={tmp_path}",
        "--algorithms=recipe",
        "--targets=d",
        "--seeds=0",
        "--adapt=0,2",
        "--json",
    ]
    outcome = json.loads(command(capsys, *words))
    rows = {row["algorithm"]: row for row in outcome["report"]}
    assert len(seen) == len(set(seen)) == 24
    assert rows["recipe"]["caveats"] == []
    for name in ("adapt:recipe", "adapt_2_shot:recipe"):
        assert rows[name]["caveats"][0].startswith("uses the target")
        assert rows[name]["difference"]["mean"] == pytest.approx(rows[name]["mean"] - rows["recipe"]["mean"])
    assert json.loads(command(capsys, *words))["plan"]["finished"] == 3
    for kind in ("text", "markdown", "latex", "csv", "html"):
        assert main(["report", str(tmp_path), f"--format={kind}"]) == 0
        assert "uses the target" in capsys.readouterr().out, kind
