import dataclasses
import json
import pathlib
import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy import stats

import dgjax
from dgjax.errors import ConfigError, DataError
from dgjax.inference import drift
from dgjax.main import main
from dgjax.model.linear import Examples
from dgjax.model.reference import HeldOut, Reference
from dgjax.scoring.predictions import Predictions
from tests.analysis.test_page import MARKUP, Page
from tests.support import write_folder

WIDTH = 48
CENTRES = np.random.default_rng(0).normal(size=(4, WIDTH)) + 1


def drawn(random, labels, size=1, shift=0.0):
    """`size` images for each label, which share most of their noise, as a patient's do."""
    groups = np.repeat(np.arange(len(labels)), size)
    noise = random.normal(size=(len(labels), WIDTH))[groups] + 0.5 * random.normal(size=(len(groups), WIDTH))
    features = (CENTRES[np.array(labels)[groups]] + 0.5 * noise + shift).astype("f")
    logits = features @ CENTRES.T / 8 - np.square(CENTRES).sum(1) / 16
    return HeldOut(Predictions.of("abcd", logits, groups=groups), features)


def alarms(reference, batch):
    table = batch.table.replace(distances=reference.distances(batch.features))
    p_values = drift.with_mix(drift.compare(reference, table, batch.features, False), reference)
    return {test for test, p in p_values.items() if p <= drift.ALPHA}


@pytest.mark.parametrize("size", [1, 5])
def test_false_alarms_are_rare_and_a_change_in_the_mix_is_told_from_one_in_the_images(size):
    random = np.random.default_rng(size)
    same, mixed, moved = [], [], []
    for _ in range(4):
        reference = Reference((), None).with_sites([drawn(random, random.integers(4, size=80), size)])
        same += [alarms(reference, drawn(random, random.integers(4, size=20), size)) for _ in range(15)]
        mixed += [alarms(reference, drawn(random, [k] * 20, size)) for k in range(4)]
        moved.append(alarms(reference, drawn(random, [0, 1, 2, 3] * 5, size, random.normal(0, 0.4, WIDTH))))
    assert sum(map(bool, same)) <= 3
    assert mixed.count({"mix"}) >= 15
    assert all("features" in found for found in moved)


def test_any_mixture_of_the_sources_is_no_drift_with_or_without_baselines():
    random = np.random.default_rng(1)
    labels = np.arange(120) % 4
    *offsets, foreign = random.normal(0, 0.5, (4, WIDTH))
    train = [Examples(drawn(random, labels, shift=offset).features, labels) for offset in offsets]
    validation = [drawn(random, labels[:40], shift=offset) for offset in offsets]
    stored = Reference.of(train, [each.features for each in validation])
    for reference in (stored, Reference.from_arrays(stored.with_baselines(validation).as_arrays())):
        for sources in ([0] * 40, [1, 2] * 20, [0] * 30 + [2] * 10):
            assert not alarms(reference, drawn(random, labels[:40], shift=np.array(offsets)[sources]))
        found = alarms(reference, drawn(random, labels[:40], shift=foreign))
        assert found >= {"features", "distance"}


def test_the_test_of_the_mix_is_fishers():
    usual = drawn(np.random.default_rng(0), [0] * 30 + [1] * 30)
    baseline = Reference((), None).with_sites([usual]).baselines[0]
    batch = drift.Comparison(20, np.array([0.9, 0.1, 0, 0]), {})
    exact = stats.fisher_exact([[18, 2], [30, 30]], alternative="greater").pvalue
    assert drift._mix_test(batch, baseline) == pytest.approx(8 * exact)


@pytest.fixture(scope="module")
def weeks(erm, tmp_path_factory):
    """A model for a site, and that site's batches: as before, blurred, of one class, and of three images."""
    root = tmp_path_factory.mktemp("weeks")
    dgjax.save(dgjax.adapt(erm, write_folder(root / "labelled", "y", 20, seed=1)), root / "model")
    files = sorted(write_folder(root / "later", "y", 30, seed=2).rglob("*.png"))
    for name, chosen in {
        "same": files[::3],
        MARKUP: files[1::3],
        "bars": files[:30],
        "few": files[:3],
    }.items():
        (root / "secret" / name).mkdir(parents=True)
        for i, file in enumerate(chosen):
            image = Image.open(file).filter(ImageFilter.GaussianBlur(1 if name == MARKUP else 0))
            image.save(root / "secret" / name / f"{i}.png")
    return root


def run(weeks, *words):
    return main(["monitor", f"--model={weeks / 'model'}", *map(str, words)])


def test_the_verb_says_what_changed_and_its_page_keeps_names_as_text(weeks, tmp_path, capsys):
    batches = [weeks / "secret" / name for name in ("same", MARKUP, "bars", "few")]
    assert run(weeks, *batches, "--json", f"--out={tmp_path / 'drift.html'}", "--pictures=3") == 3
    rows = json.loads(capsys.readouterr().out)
    assert [(row["batch"], row["images"]) for row in rows] == [
        *zip(map(str, batches), [30, 30, 30, 3], strict=True)
    ]
    assert [row["drift"] for row in rows] == [False, True, True, False]
    assert [row["change"] for row in rows] == ["none", "images", "mix", "too few"]
    assert "bars is 100% of the answers, and was 33%" in rows[2]["finding"]

    source = (tmp_path / "drift.html").read_text("utf-8")
    page = Page(source)
    assert f"Drift in 2 of 4: {MARKUP}, bars." in page.text and "secret" not in source
    assert sum(tag == "img" for tag, _ in page.tags) == 4
    assert not any("onerror" in attributes for _, attributes in page.tags)

    assert run(weeks, batches[0]) == 0
    assert "No change was found." in capsys.readouterr().out


def test_a_table_names_batches_and_patients_and_python_takes_arrays(weeks):
    model = dgjax.load(weeks / "model")
    lines = [f"same/{i}.png,w9,p{i}" for i in range(30)] + [
        f"bars/{i}.png,w10,p{30 + i % 4}" for i in range(30)
    ]
    table = weeks / "secret" / "weeks.csv"
    table.write_text("\n".join(["path,week,patient", *lines]))
    rows = dgjax.monitor(model, table, batch_column="week")
    table.unlink()
    assert [(row["batch"], row["change"]) for row in rows] == [("w9", "none"), ("w10", "too few")]

    pixels = np.stack([Image.open(file) for file in (weeks / "secret" / "same").iterdir()])
    rows = dgjax.monitor(model, {"as before": pixels, "dark": pixels // 2})
    assert [(row["batch"], row["drift"]) for row in rows] == [("as before", False), ("dark", True)]


def test_predict_warns_of_the_folder_whose_images_changed(weeks, caplog):
    dgjax.predict(dgjax.load(weeks / "model"), [weeks / "secret" / name for name in ("same", MARKUP, "bars")])
    assert caplog.text.count("have shifted") == 1 and f"{MARKUP}/ have shifted" in caplog.text


@pytest.mark.parametrize("name", ["erm", "recipe_labels"])
def test_a_stored_model_is_monitored_with_what_it_holds(name, tmp_path, monkeypatch):
    from tests.release import record_sites

    monkeypatch.chdir(tmp_path)
    record_sites.write_inputs()
    model = dgjax.load(pathlib.Path(record_sites.__file__).parent / "stored" / "site_models" / name)
    rows = dgjax.monitor(model, ["sites/a" if name == "erm" else "sites/d", "foreign"])
    assert [row["drift"] for row in rows] == [False, True]
    assert rows[0]["p_values"].keys() == {"features", "distance"}


def test_refusals(erm, weeks, tmp_path):
    bare = dataclasses.replace(erm, reference=None)
    (tmp_path / "empty").mkdir()
    shutil.copytree(weeks / "secret" / "few", tmp_path / "copies")
    for i in range(20):
        shutil.copy(tmp_path / "copies" / "0.png", tmp_path / "copies" / f"{i + 3}.png")
    for model, batches, message in [
        (erm, tmp_path / "empty", "[Nn]o images"),
        (erm, tmp_path / "copies", "Too few to judge: 3 of the 5"),
        (erm, [], "no batches"),
        (bare, weeks / "secret" / "same", "dgjax adapt"),
    ]:
        with pytest.raises((ConfigError, DataError), match=message):
            dgjax.monitor(model, batches)
    assert dgjax.monitor(dgjax.adapt(bare, weeks / "secret" / "same"), weeks / "secret" / MARKUP)[0]["drift"]
