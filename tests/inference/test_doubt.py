import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest

import dgjax
from dgjax.algorithms import Recipe
from dgjax.errors import ConfigError, StorageError
from dgjax.main import main
from dgjax.model.reference import Thresholds

NOISE = np.random.default_rng(0).integers(0, 256, (12, 12, 12, 3), np.uint8)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("doubt")


@pytest.fixture(scope="module")
def recipe(data, workdir):
    return dgjax.fit(Recipe(backbone="tiny", grey=False), data, workdir)


def test_a_trained_model_marks_other_images_and_warns_of_them(recipe, data, caplog):
    for own in (*data.sources.train, *data.sources.validation):
        assert np.mean([row["unfamiliar"] for row in dgjax.predict(recipe, own)]) <= 0.05
    assert "shifted" not in caplog.text
    assert all(row["unfamiliar"] for row in dgjax.predict(recipe, NOISE * np.uint8([1, 0, 0])))
    assert "shifted" in caplog.text


def test_marks_are_the_same_in_every_output(recipe, folder, tmp_path, capsys):
    middle = np.median([row["probability"] for row in dgjax.predict(recipe, folder / "d")])
    reference = dataclasses.replace(
        recipe.reference, thresholds=Thresholds.of(np.full(99, middle), np.ones(99, bool))
    )
    dgjax.save(dataclasses.replace(recipe, reference=reference), tmp_path)

    def printed(*words):
        assert main([*words, f"--model={tmp_path}", "--max-error=0.02", str(folder / "d")]) == 0
        return capsys.readouterr().out

    rows, scores = json.loads(printed("predict", "--json")), json.loads(printed("evaluate", "--json"))
    assert scores["coverage"] == 0.5
    for mark, share in dict(unfamiliar=scores["unfamiliar"], abstain=1 - scores["coverage"]).items():
        marks = [row[mark] for row in rows]
        assert np.mean(marks) == pytest.approx(share)
        assert [f"\t{mark}" in line for line in printed("predict").splitlines()] == marks
        for verb in ("predict", "evaluate"):
            assert [row[mark] == "1" for row in csv.DictReader(printed(verb, "--csv").splitlines())] == marks
    with pytest.raises(ConfigError, match="from 0 to 1"):
        dgjax.predict(recipe, NOISE, max_error=5)


def test_a_reference_is_saved_whole_and_changes_no_probability(recipe, data, tmp_path):
    dgjax.save(recipe, tmp_path)
    rows = dgjax.predict(dgjax.load(tmp_path), data.target)
    assert rows == dgjax.predict(recipe, data.target)
    plain = dgjax.predict(dataclasses.replace(recipe, reference=None), data.target)
    assert plain == [{key: row[key] for key in ("path", "label", "probability")} for row in rows]
    (tmp_path / "reference.safetensors").unlink()
    with pytest.raises(StorageError, match="missing or damaged"):
        dgjax.load(tmp_path)


def test_a_stage_that_lost_its_reference_trains_again(recipe, data, workdir, tmp_path):
    shutil.copytree(workdir, tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.glob("stages/recipe-*/model/reference.safetensors")
    file.write_bytes(file.read_bytes()[:-4])
    assert (
        dgjax.fit(Recipe(backbone="tiny", grey=False), data, tmp_path).reference.shifted
        == recipe.reference.shifted
    )
