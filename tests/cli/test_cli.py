import csv
import io
import json
import shutil

import pytest

import dgjax
from dgjax.algorithms import Refit
from dgjax.algorithms.core.interface import Task
from dgjax.data.batches import Reader
from dgjax.errors import ConfigError
from dgjax.main import main
from dgjax.training.feeding.feed import Feed
from tests.support import ROOT, python

CONFIGS = sorted(path.name for path in (ROOT / "configs").glob("*.py"))
TASK = Task(("x", "y"), ("a", "b"), (50, 50), 224)


@pytest.fixture(scope="module")
def train(folder, tmp_path_factory):
    flags = dict(root=folder, name="", target="d", image_size=12)
    data = [f"--config.data.{name}={value}" for name, value in flags.items()]
    short = [
        "--config.algorithm.steps=4",
        "--config.algorithm.base.steps",
        "30",
        "--config.algorithm.base.lr=0.05",
        "--config.algorithm.base.augmentation=none",
        "--config.algorithm.generator=tiny",
        "--config.algorithm.generator_weights=none",
        "--config.algorithm.strengths=1",
    ]
    return [
        "--config=configs/demo.py:backbone=tiny",
        *data,
        *short,
        f"--workdir={tmp_path_factory.mktemp('cli')}",
    ]


def output(capsys, *argv):
    assert main([*map(str, argv)]) == 0
    return capsys.readouterr().out


def test_train_evaluate_and_predict_agree(train, folder, data, capsys):
    result = json.loads(output(capsys, *train, "--json"))
    assert (result["target"], result["images"], result["protocol"]) == ("d", 24, "domainbed")
    assert 0 < result["mean_mask"] < 1 and result["validation_accuracy"] > 0.5
    assert abs(result["accuracy"] - result["base_accuracy"]) <= result["predictions_changed"] + 1e-9
    assert json.loads(output(capsys, *train, "--json")) == result
    text = output(capsys, *train)
    assert "erm (base)" in text and f"{100 * result['accuracy']:.1f}%" in text and "demonstration" in text

    model = f"--model={result['model']}"
    rows = json.loads(output(capsys, "predict", model, folder / "d", "--json"))
    right = {row["path"]: f"/{row['label']}/" in row["path"] for row in rows}
    assert sum(right[data.target.path(i)] for i in range(24)) / 24 == pytest.approx(result["accuracy"])
    scores = json.loads(output(capsys, "evaluate", model, folder / "d", "--json"))
    assert (scores["images"], scores["accuracy"]) == (30, pytest.approx(sum(right.values()) / 30))


def test_with_no_target_it_trains_on_every_domain(train, folder, capsys, monkeypatch):
    drawn, read = set(), Reader.__call__
    batches = Feed.batches

    def record(self, images, index):
        drawn.add(images.path(index))
        return read(self, images, index)

    def recorded(self, start):
        """Reads all of a stage's batches at once, so that validation is not among them."""
        assert self.reader  # its features are made first
        with monkeypatch.context() as patch:
            patch.setattr(Reader, "__call__", record)
            return iter(list(batches(self, start)))

    monkeypatch.setattr(Feed, "batches", recorded)
    result = json.loads(output(capsys, *train, "--config.data.target=", "--json"))
    assert (result["sources"], result["accuracy"], result["images"]) == (list("abcd"), None, 0)
    for domain, validation in result["validation"].items():
        trained = sum(path.startswith(f"{folder / domain}/") for path in drawn)
        assert (trained, validation["images"]) == (24, 6)


def test_a_card_is_written_once_and_the_result_adds_the_target(train, capsys):
    result = json.loads(output(capsys, *train, "--json"))
    card = dgjax.load(result["model"]).card
    assert "targets" not in card and result["validation"] == card["validation"]
    scored = result["targets"]["d"]
    assert scored["low"] < scored["accuracy"] <= scored["high"] and scored["kept_out"] == 0


def test_a_base_from_another_split_is_refused(train, folder, capsys, tmp_path):
    base = dgjax.load(json.loads(output(capsys, *train, "--json"))["model"])
    other = dgjax.load_data(folder, target="d", image_size=12, seed=1)
    with pytest.raises(ConfigError, match=r"another split.*its seed, 0, and its protocol, domainbed"):
        dgjax.fit(Refit(base=base), other, tmp_path)


def test_csv_keeps_text_as_text_and_goes_on_past_a_bad_file(train, folder, tmp_path, capsys, monkeypatch):
    model = json.loads(output(capsys, *train, "--json"))["model"]
    monkeypatch.chdir(tmp_path)
    shutil.copy(folder / "a" / "bars" / "0.png", '=1+1,"x".png')
    (tmp_path / "bad.png").write_text("no")
    assert main(["predict", f"--model={model}", "--csv", "--top-k=2", "bad.png", '=1+1,"x".png']) == 1
    printed = capsys.readouterr()
    (row,) = csv.DictReader(io.StringIO(printed.out))
    assert row["path"] == '\'=1+1,"x".png' and row["label"] != row["label_2"] and "bad.png" in printed.err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.data.root=/no/such/folder", "/no/such/folder"),
        ("--config.data.target=e", "a, b, c, d"),
        ("--config.data.tagret=d", "Did you mean 'target'"),
        ("--config.data.image_size=big", "whole number"),
        ("--config.sed=1", "Did you mean '--config.seed'"),
        ("--config.seed=-1", "from 0 to"),
        ("--config.seed.x=1", "--config.seed must be a whole number"),
        ("--config.algorithm.tua=1", "Did you mean 'tau'"),
        ("--config.algorithm.gamma=1", "Unknown dispel setting 'gamma'"),
        ("--config.algorithm.tau=-1", "--config.algorithm.tau must be above 0"),
        ("--config.algorithm.base.lr=fast", "--config.algorithm.base.lr must be a finite number"),
        ("--config.algorithm.remat=maybe", "true or false"),
        ("--config.algorithm.base.lr=1e38", "diverged"),
        ("--config.algorithm.generator_weights=/no/such.safetensors", "no weights file"),
        ("--config.algorithm.base=/no/such/model", "No model in"),
        ("--config=configs/demo.py:gpu", "after the config's colon"),
        ("--config=configs/demo.py:algorithm=dipsel", "Did you mean 'dispel'"),
        ("--config=configs/demo.py:algorithm=erm,base=coral", "takes no base"),
        ("--config=configs/dmeo.py", "Did you mean 'configs/demo.py'"),
        ("--wrokdir=x", "--wrokdir"),
    ],
)
def test_a_mistake_gives_one_message(train, flag, message, capsys):
    assert main([*train, flag, "--quiet"]) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.startswith("error: ") and printed.err.count("\n") == 1
    assert message in printed.err


def test_help_needs_no_jax():
    script = """
import contextlib, sys
from dgjax.main import VERBS, main
for argv in (["--help"], *([verb, "--help"] for verb in VERBS)):
    with contextlib.suppress(SystemExit):
        main(argv)
assert main(["--config=configs/dispel_pacs.py", "--jsno"]) == 2
assert "jax" not in sys.modules
"""
    finished = python("-c", script)
    assert finished.returncode == 0, finished.stderr
    assert "examples:" in finished.stdout
