import csv
import io
import json
import shutil

import pytest

from dgjax import algorithms
from dgjax.algorithms import CORAL, DISPEL, LRDG, SWAD, DomainSpecific
from dgjax.algorithms.interface import Task
from dgjax.config import Text, load_config
from dgjax.main import main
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


def test_with_no_target_it_trains_on_everything(train, capsys):
    result = json.loads(output(capsys, *train, "--config.data.target=", "--json"))
    assert (result["sources"], result["accuracy"], result["images"]) == (list("abcd"), None, 0)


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
        ("--config.seed.x=1", "single value"),
        ("--config.algorithm.tua=1", "Did you mean --config.algorithm.tau"),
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


def test_help_and_typos_need_no_jax():
    script = """
import contextlib, sys
from dgjax.main import VERBS, main
for argv in (["--help"], *([verb, "--help"] for verb in VERBS)):
    with contextlib.suppress(SystemExit):
        main(argv)
for typo in ("--config.algorithm.base.stpes=1", "--config.data.rot=x", "--jsno"):
    assert main(["--config=configs/dispel_pacs.py", typo]) == 2
assert "jax" not in sys.modules
"""
    finished = python("-c", script)
    assert finished.returncode == 0, finished.stderr
    assert "examples:" in finished.stdout


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("preset", ["", "cpu,"])
def test_every_config_takes_every_algorithm(config, preset):
    for name in algorithms.CLASSES:
        assert load_config(f"configs/{config}:{preset}algorithm={name}").algorithm().name == name


@pytest.mark.parametrize(
    ("choice", "lr", "batch_size"),
    [
        ("dispel_pacs.py", 5e-5, 64),
        ("dispel_pacs.py:backbone=resnet18", 1e-3, 128),
        ("dispel_pacs.py:base=dann", 5e-3, 64),
        ("dispel_vlcs.py:backbone=resnet18", 3e-4, 128),
        ("dispel_terra_incognita.py", 2e-4, 64),
    ],
)
def test_dispels_published_settings(choice, lr, batch_size):
    dispel = load_config(f"configs/{choice}").algorithm()
    assert (dispel.lr, dispel.batch_size, dispel.tau, dispel.generator) == (lr, batch_size, 0.1, "resnet50")


def test_lrdgs_config_is_its_defaults():
    assert load_config("configs/lrdg_pacs.py").algorithm() == LRDG(specific=DomainSpecific())


def test_overrides_reach_inner_algorithms_and_keep_their_types():
    def built(choice, **overrides):
        texts = {f"algorithm.{name.replace('__', '.')}": Text(value) for name, value in overrides.items()}
        return load_config(f"configs/{choice}", texts).algorithm()

    dispel = built("dispel_pacs.py:cpu,base=coral", tau="1", base__steps="1e2", freeze_generator="false")
    assert isinstance(dispel, DISPEL) and isinstance(dispel.base, CORAL)
    assert (dispel.tau, dispel.base.steps, dispel.freeze_generator) == (1.0, 100, False)
    swad = built("folder.py:cpu,algorithm=swad", steps="7", tolerance="0.2")
    assert isinstance(swad, SWAD) and (swad.base.steps, swad.tolerance) == (7, 0.2)
    assert built("demo.py:algorithm=global_mask", shares="0,0.5").shares == (0.0, 0.5)
    stage1 = built("lrdg_pacs.py:backbone=resnet50", specific__epochs="3").parents(TASK)["specific to a"]
    assert stage1 == DomainSpecific(backbone="resnet50", epochs=3, domain="a")
