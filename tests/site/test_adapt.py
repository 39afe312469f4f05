import dataclasses
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

import dgjax
from dgjax.algorithms import Refit
from dgjax.data.images import join
from dgjax.errors import ConfigError, DataError
from dgjax.experiments import adapted, run
from dgjax.main import main
from dgjax.model import linear, normalise
from dgjax.model.linear import Examples
from dgjax.model.reference import Classes, Thresholds
from dgjax.site import adapting, heads
from tests.experiments.records import command
from tests.support import CLASSES, ROOT, assert_identical, differ

MEANS = 4 * np.eye(3, dtype="f")
HEAD = {"kernel": MEANS.T, "bias": np.zeros(3, "f")}


def cloud(counts, offset=0.0):
    labels = np.repeat(range(3), counts)
    noise = np.random.default_rng(len(labels)).normal(size=(len(labels), 3))
    return Examples((MEANS[labels] + noise + offset).astype("f"), labels)


def accuracy(head, site):
    return np.mean(linear.logits(head, site.features).argmax(1) == site.labels)


def test_an_unsure_head_centres_the_site_and_a_sure_one_keeps_its_class_shares():
    classes = Classes.of(cloud([200] * 3))
    moved, skewed = cloud([100] * 3, np.array([5, 0, 0])), cloud([280, 10, 10])
    unsure = {name: array / 1000 for name, array in HEAD.items()}
    assert (
        accuracy(HEAD, moved) < 0.6 and accuracy(heads.shift(unsure, classes, moved.features), moved) > 0.97
    )
    assert accuracy(heads.shift(HEAD, classes, skewed.features), skewed) > accuracy(HEAD, skewed) - 0.01


@pytest.mark.parametrize(
    ("sources", "labelled"),
    [([50, 50, 50], [5, 5, 5]), (None, [5, 5, 5]), ([50, 50, 50], [5, 5, 0]), ([50, 50, 2], [5, 5, 0])],
)
def test_five_labels_a_class_undo_a_shift_and_no_class_is_forgotten(sources, labelled):
    offset = np.array([5, 0, 0])
    classes = sources and Classes.of(cloud(sources))
    head = heads.with_labels({k: v / 10 for k, v in HEAD.items()}, classes, cloud(labelled, offset))
    assert accuracy(head, cloud([100] * 3, offset)) > 0.85  # from under 0.6


def test_prototypes_by_hand():
    z = np.float32([[4, 3], [0, 2]])
    head = heads.prototypes({"kernel": np.eye(2, dtype="f"), "bias": np.zeros(2, "f")}, z)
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


@pytest.fixture
def flat(folder, tmp_path):
    (tmp_path / "flat").mkdir()
    for file in (folder / "d").glob("*/*.png"):
        shutil.copy(file, tmp_path / "flat" / f"{file.parent.name}{file.name}")
    return tmp_path / "flat"


@pytest.fixture
def verb(erm):
    def adapt(site, out, *more, model=erm.path):
        return main(["adapt", f"--model={model}", str(site), f"--out={out}", *more])

    return adapt


def contents(folder):
    return {file.name: file.read_bytes() for file in pathlib.Path(folder).iterdir()}


def test_the_verb_infers_labels_and_keeps_no_path_or_hash(verb, folder, flat, data, tmp_path, capsys):
    for method, site in {"unlabelled": flat, "labels": folder / "d"}.items():
        assert verb(site, tmp_path / method, "--json") == 0
        assert json.loads(capsys.readouterr().out)["method"] == method
        assert "This model uses the target" in (tmp_path / method / "card.md").read_text()
        stored = b"".join(contents(tmp_path / method).values())
        for private in (str(tmp_path.parent), "pytest", *(f"{d:016x}" for d in data.target.digests.tolist())):
            assert private.encode() not in stored
    (flat / "broken.png").write_bytes(b"not an image")
    assert (verb(flat, tmp_path / "new"), verb(flat, tmp_path / "new", "--skip-unreadable")) == (2, 0)
    assert "Predictions changed: 0 of these 30." in capsys.readouterr().out


def test_out_is_never_an_input_or_another_file(verb, erm, flat, tmp_path):
    before = contents(erm.path)
    (tmp_path / "link").symlink_to(erm.path)
    assert verb(flat, erm.path, "--overwrite") == verb(flat, tmp_path / "link", "--overwrite") == 2
    assert contents(erm.path) == before
    (flat / "card.md").write_text("mine")
    assert verb(flat, flat, "--overwrite") == verb(flat, flat / "card.md", "--overwrite") == 2
    assert (flat / "card.md").read_text() == "mine"
    assert [verb(flat, tmp_path / "out", *more) for more in ([], [], ["--overwrite"])] == [0, 2, 0]


def test_of_two_adapts_at_once_the_later_fails(verb, erm, flat, data, tmp_path, monkeypatch):
    first, adapt = dgjax.adapt(erm, data.target), adapting.adapt

    def overtaken(*arguments, **options):
        dgjax.save(first, tmp_path / "out")
        return adapt(*arguments, **options)

    monkeypatch.setattr(adapting, "adapt", overtaken)
    assert verb(flat, tmp_path / "out") == 2
    assert_identical(dgjax.load(tmp_path / "out").params, first.params)


def test_without_labels_no_prediction_changes_unless_a_method_is_named(erm):
    one_class = np.random.default_rng(0).integers(0, 256, (20, 12, 12, 3), np.uint8)
    for model in (erm, dataclasses.replace(erm, reference=None)):
        assert_identical(dgjax.adapt(model, one_class).params, erm.params)
    for method in ("shift", "prototypes", "batch_norm"):
        new = dgjax.adapt(erm, one_class, method=method)
        before, after = ([row["label"] for row in dgjax.predict(each, one_class)] for each in (erm, new))
        assert differ((new.params, new.stats), (erm.params, erm.stats))
        assert new.card["adapted"]["changed"] == np.not_equal(before, after).sum()


@pytest.mark.parametrize("method", ["unlabelled", "prototypes", "batch_norm"])
def test_without_labels_a_model_abstains_on_as_many_images_as_before(erm, method):
    images = np.random.default_rng(0).integers(0, 256, (20, 12, 12, 3), np.uint8)
    middle = np.median([row["probability"] for row in dgjax.predict(erm, images)])
    thresholds = Thresholds.of(np.full(99, middle), np.ones(99, bool))
    model = dataclasses.replace(erm, reference=dataclasses.replace(erm.reference, thresholds=thresholds))
    assert (
        sum(row["abstain"] for row in dgjax.predict(dgjax.adapt(model, images, method=method), images)) == 10
    )


def test_the_columns_of_predict_do_not_depend_on_the_model(erm, data, flat, tmp_path, capsys):
    models = {"bare": dataclasses.replace(erm, reference=None), "adapted": dgjax.adapt(erm, data.target)}
    for name, model in models.items():
        dgjax.save(model, tmp_path / name)
        assert main(["predict", f"--model={tmp_path / name}", "--csv", str(flat)]) == 0
        header, row, *_ = capsys.readouterr().out.splitlines()
        assert header == "path,label,probability,unfamiliar,abstain"
        assert row.endswith(",,") == (name == "bare")


@pytest.mark.parametrize("method", ["shift", "prototypes", "batch_norm"])
def test_adapting_to_its_own_sources_changes_nothing(erm, data, method):
    own = join([*data.sources.train, *data.sources.validation])
    for images in (own, own.take(own.labels == 0)):
        new = dgjax.adapt(erm, images, method=method)
        assert_identical((new.params, new.stats), (erm.params, erm.stats))


def test_several_labelled_sets_keep_their_labels(erm, folder, data):
    for given in (data.targets, [folder / "c", folder / "d"]):
        assert dgjax.adapt(erm, given).card["adapted"]["method"] == "labels"


def test_an_image_whose_features_are_not_finite_is_named(erm, data):
    params = jax.tree.map(np.array, erm.params)
    params["encoder"]["network"]["module"]["norm"]["bias"][0] = np.inf
    for method in ("labels", "shift", "unlabelled"):
        with pytest.raises(DataError, match=r"\.png is not a finite"):
            dgjax.adapt(dataclasses.replace(erm, params=params), data.target, method=method)


def test_a_prediction_does_not_depend_on_its_neighbours(erm, data):
    model = dgjax.adapt(erm, data.target, method="unlabelled")
    together = dgjax.predict(model, data.target)
    alone = dgjax.predict(model, data.target.take([5]))[0]
    assert alone == together[5] | {"probability": pytest.approx(together[5]["probability"], abs=1e-6)}
    assert np.mean([row["unfamiliar"] for row in together]) < 0.1


def test_refusals(erm, data):
    bare, target = dataclasses.replace(erm, reference=None), data.target
    images = np.random.default_rng(0).integers(0, 256, (15, 12, 12, 3), np.uint8)
    for model, arguments, method, message in [
        (erm, [images], "auto", "Too few images to adapt to: 15"),
        (erm, [images[[0] * 20]], "auto", "1 distinct image"),
        (erm, [images], "labels", "have no labels"),
        (erm, [images, ["bars"] * 15], "auto", "none is labelled checks, stripes"),
        (bare, [target.take(target.labels > 0)], "auto", "none is labelled bars"),
        (erm, [images, [*CLASSES * 4, "bars", "bars", "dots"]], "auto", "no class 'dots'"),
        (erm, [images, CLASSES * 5], "shift", "reads no labels"),
        (bare, [target], "shift", "no statistics of its sources"),
        (erm, [target], "centre", "method 'centre'"),
        (dgjax.adapt(erm, target), [target], "auto", "adapted already"),
    ]:
        with pytest.raises((ConfigError, DataError), match=message):
            dgjax.adapt(model, *arguments, method=method)


def test_a_method_on_an_adapted_base_is_labelled_too(erm, data, tmp_path):
    result = run.run(Refit(base=dgjax.adapt(erm, data.target), steps=1, batch_size=8), data, tmp_path)
    assert "adapted to 24 labelled images" in result["uses_target"]


def test_a_sweeps_labels_come_from_groups_that_are_not_scored(erm, data, monkeypatch):
    patients = dataclasses.replace(data.target, groups=np.arange(24, dtype=np.uint64) % 6)
    lent, scored, adapt, predict = [], [], adapting.adapted, adapted.predict
    monkeypatch.setattr(adapting, "adapted", lambda m, x, how: lent.append(x) or adapt(m, x, how))
    monkeypatch.setattr(adapted, "predict", lambda m, x: scored.append(x) or predict(m, x))
    adapted._with_labels(erm, patients, patients.take([0, 1]), 2, 0)
    for labelled, half in zip(lent, scored[-2:], strict=True):
        assert not set(labelled.groups) & set(half.groups)
        outside = patients.labels[~np.isin(patients.groups, half.groups)]
        assert np.bincount(labelled.labels).tolist() == np.minimum(np.bincount(outside), 2).tolist()
    assert sorted(join(scored[-2:]).digests) == sorted(patients.digests)


@pytest.mark.full
def test_a_sweep_adds_paired_rows_that_use_the_target(folder, tmp_path, capsys):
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
    assert rows["recipe"]["caveats"] == []
    for name in ("adapt:recipe", "adapt_2_shot:recipe"):
        assert rows[name]["caveats"][0].startswith("uses the target")
        assert rows[name]["difference"]["mean"] == pytest.approx(rows[name]["mean"] - rows["recipe"]["mean"])
    assert json.loads(command(capsys, *words))["plan"]["finished"] == 3
    for kind in ("text", "markdown", "latex", "csv", "html"):
        assert main(["report", str(tmp_path), f"--format={kind}"]) == 0
        assert "uses the target" in capsys.readouterr().out, kind
