import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

from dgjax import load_data
from dgjax.algorithms.core import cost
from dgjax.config import Text
from dgjax.experiments import candidates, results, sweep
from dgjax.experiments.costs import costs_of
from dgjax.runtime import storage
from dgjax.training import forecast, stages
from tests.experiments.records import cells, command
from tests.support import CLASSES, ROOT, write_folder

CONFIG = str(ROOT / "tests" / "experiments" / "tiny_config.py")


def plan(
    folder,
    names,
    overrides=None,
    *,
    text="",
    grid=(),
    trials=1,
    rule="source",
    targets="d",
    seeds=(0,),
    shots=(),
    workdir=None,
):
    overrides = {name: Text(value) for name, value in ({"data.root": folder} | (overrides or {})).items()}
    space = candidates.space_of(f"{CONFIG}:{text}", names.split(","), overrides, grid, trials)
    return sweep.plan(space, list(targets), seeds, rule, shots, str(workdir or folder.parent / "unused"))


def arguments(folder, workdir, *more):
    return ["sweep", f"--config={CONFIG}", f"--config.data.root={folder}", f"--workdir={workdir}", *more]


@pytest.fixture
def trained(monkeypatch):
    """The keys of the stages that are trained, in order."""
    keys = []
    train = stages._train

    def counted(stage, *rest):
        keys.append(stage.key)
        train(stage, *rest)

    monkeypatch.setattr(stages, "_train", counted)
    return keys


def test_the_estimate_counts_a_frozen_backbones_pass_over_a_domain_once(folder, tmp_path, monkeypatch):
    """At a second an image. A domain has 30 images, of which 24 train."""
    monkeypatch.setattr(forecast, "_timing", lambda network, size: cost.Timing(1.0, 0.0))
    monkeypatch.setattr(cost, "PASSES_PER_UPDATE", 3)

    def seconds(*arguments, **options):
        return {
            name: each["seconds"]
            for name, each in costs_of(plan(folder, *arguments, **options), True, {}).items()
        }

    (tmp_path / "weights.pth").write_bytes(b"never loaded")
    weights = {"algorithm.weights": tmp_path / "weights.pth"}
    assert seconds("probe", weights, targets="abcd", seeds=(0, 1)) == {"probe": 4 * 30}
    assert seconds("probe", targets="ab") == {"probe": 2 * 4 * 30}  # each starts at random, so none is shared
    steps = 20 * 3 * 8 * 3  # steps × sources × batch × passes
    erm = steps + 2 * 3 * 6 + 3 * 30 + 30  # with two validations, the reference and the target
    assert seconds("erm,mldg") == {"erm": erm, "mldg": erm + steps}
    masked = seconds("global_mask,refit", seeds=(0, 1))
    assert masked == {"erm": 2 * erm, "global_mask": 2 * 4 * 30, "refit": 0}
    half_frozen = {"algorithm.backbone": "resnet18", "algorithm.frozen_blocks": 3, "data.image_size": 32}
    assert seconds("erm", half_frozen) == {"erm": (erm + 4 * 30) / 2}


def test_draws_have_domainbeds_check_values():
    drawn = candidates.draw(("erm",), 1, 0)
    assert (drawn["lr"], drawn["batch_size"]) == (pytest.approx(2.70289e-5, rel=1e-5), 39)
    assert drawn["weight_decay"] == pytest.approx(4.483288e-4)
    assert candidates.draw(("swad", "erm"), 1, 0)["base.lr"] == drawn["lr"]
    assert candidates.draw(("erm",), 1, 1)["lr"] != drawn["lr"]
    assert candidates.draw(("erm",), 0, 0) == {}


@pytest.mark.parametrize(
    ("overrides", "erm_steps", "dispel_steps"),
    [
        ({"algorithm.steps": 50}, 50, 50),
        ({"algorithm.base.steps": 50}, 50, 4),
        ({"algorithm.base.steps": 50, "algorithm.steps": 7}, 50, 7),
        ({"algorithm.tau": 0.5, "algorithm.dropout": 0.1}, 20, 4),
    ],
)
def test_a_swept_base_is_the_very_same_stage(folder, overrides, erm_steps, dispel_steps):
    erm, dispel, sma = (job.stage for job in plan(folder, "erm,dispel,sma", overrides))
    assert dispel.parents["base"].key == erm.key and sma.algorithm.base == erm.algorithm
    assert (erm.algorithm.steps, dispel.algorithm.steps) == (erm_steps, dispel_steps)


def test_a_search_pairs_draws_with_their_base_and_keeps_what_is_pinned(folder):
    jobs = plan(folder, "erm,dispel", {"algorithm.batch_size": 6}, trials=3)
    erms, dispels = jobs[:3], jobs[3:]
    assert [job.stage.parents["base"].key for job in dispels] == [job.stage.key for job in erms]
    assert len({job.stage.algorithm.lr for job in jobs}) == 6
    assert {job.stage.algorithm.batch_size for job in jobs} == {6}
    assert len({job.stage.parents["base"].key for job in plan(folder, "dispel", trials=3)}) == 1


@pytest.mark.parametrize(("steps", "sizes"), [(999, [8, 8]), (1000, [8, 39])])
def test_only_a_long_run_draws_its_batch_size(folder, steps, sizes):
    jobs = plan(folder, "erm,sma", {"algorithm.steps": steps}, trials=2)
    assert [job.stage.algorithm.batch_size for job in jobs[:2]] == sizes
    assert [job.stage.algorithm.base for job in jobs[2:]] == [job.stage.algorithm for job in jobs[:2]]


def test_grids_and_bases_reach_only_the_methods_that_have_them(folder):
    grid = ["algorithm.tau=0.1,0.5", "algorithm.shares=(0.1,0.2),(0.3,)"]
    jobs = plan(folder, "erm,dispel,global_mask:erm", text="algorithm=sma,base=coral", grid=grid)
    assert [job.method for job in jobs] == ["erm", *["dispel:coral"] * 2, *["global_mask"] * 2]
    assert [job.stage.algorithm.shares for job in jobs[3:]] == [(0.1, 0.2), (0.3,)]


def test_folds_do_not_depend_on_the_target(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "toy")
    write_folder(other, domains="d", seed=1)
    ours, theirs = (
        [
            job
            for job in plan(root, "erm", grid=["algorithm.lr=0.1,0.2"], rule="leave-one-out")
            if job.kind == "folds"
        ]
        for root in (folder, other)
    )
    assert [(*job.data.sources.names, job.data.target.name) for job in ours[:3]] == [
        *map(tuple, ("bca", "acb", "abc"))
    ]
    assert len(ours) == 6
    for first, second in zip(ours, theirs, strict=True):
        assert (first.stage.key, first.data.target.fingerprint) == (
            second.stage.key,
            second.data.target.fingerprint,
        )


def test_folds_leave_out_a_sources_own_test_part(tmp_path):
    for domain in "abcd":
        for seed, part in enumerate(("train", "test")):
            made = write_folder(tmp_path / "made", domain, seed=10 * ord(domain) + seed)
            shutil.move(made / domain, tmp_path / "toy" / domain / part)
    jobs = plan(tmp_path / "toy", "erm", grid=["algorithm.lr=0.1,0.2"], rule="leave-one-out")
    folds = [job.data for job in jobs if job.kind == "folds"]
    assert len(folds) == 6
    for data in folds:
        paths = [each.path(i) for each in (*data.targets, *data.target_holdouts) for i in range(len(each))]
        assert len(paths) == 30 and all("/train/" in path for path in paths)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--algorithms=erm,dispell"], "Did you mean 'dispel'?"),
        (["--algorithms=coral:erm"], "takes no base"),
        (["--algorithms=erm,coral", "--config.algorithm.tau=1"], "algorithm.tau"),
        (["--grid=lr=1,2"], "--grid takes"),
        (["--grid=algorithm.lr=0.1,-1"], "must be above 0"),
        (["--grid=algorithm.lr=1,2", "--config.algorithm.lr=3"], "given twice"),
        (["--seeds=0,x"], "whole numbers"),
        (["--targets=a", "--config.data.target=b"], "not both"),
        (["--targets=z"], "Unknown domain"),
        (["--worker=2/2"], "--worker takes"),
        (["--search=0"], "at least 1"),
        (["--halving"], "Give --search=N"),
        (["--halving", "--search=3", "--selection=oracle"], "no other --selection"),
        (["--search=2", "--selection=leave-one-out", "--config.data.sources=a"], "Cannot leave one of a out"),
    ],
)
def test_mistakes_stop_the_sweep_before_it_starts(folder, tmp_path, capsys, options, message):
    assert message in command(capsys, *arguments(folder, tmp_path / "runs", *options), status=2)
    assert not (tmp_path / "runs").exists()


def test_a_sweep_from_its_plan_to_its_chosen_model(folder, tmp_path, capsys, monkeypatch, trained):
    counted = stages._train

    def interrupt():
        raise KeyboardInterrupt

    workdir = tmp_path / "my runs"
    options = (
        "--algorithms=erm,dispel",
        "--grid=algorithm.tau=0.1,0.5",
        "--targets=d",
        "--seeds=0,1",
        "--json",
    )
    sweeping = arguments(folder, workdir, *options)

    planned = json.loads(command(capsys, *sweeping, "--dry-run"))["plan"]
    assert (planned["runs"], planned["stages"]["erm"]["shared"], workdir.exists()) == (6, 2, False)

    with monkeypatch.context() as patch:
        patch.setattr(stages, "_train", lambda *all: interrupt() if len(trained) == 3 else counted(*all))
        command(capsys, *sweeping, "--worker=1/2", status=130)
    half = cells(capsys, workdir)["dispel", "d"]
    assert (half["seeds"], half["missing"], len(trained)) == (1, 2, 3)
    assert "Missing: DISPEL on d, seed" in command(capsys, "report", workdir)

    outcome = json.loads(command(capsys, *sweeping))
    assert (outcome["plan"]["finished"], len(trained), len(set(trained))) == (3, 6, 6)
    erm, dispel = outcome["report"]
    assert dispel["difference"]["mean"] == pytest.approx(dispel["mean"] - erm["mean"])
    assert (dispel["seeds"], dispel["difference"]["covers"]) == (2, "seeds and test images")

    chosen = dispel["chosen"][1]
    again = json.loads(command(capsys, *shlex.split(chosen["command"])[1:], "--json"))
    assert (again["model"], again["accuracy"], len(trained)) == (chosen["model"], chosen["accuracy"], 6)
    assert chosen["command"] in command(capsys, *sweeping[:-1])

    runs = sorted(path.relative_to(workdir / "tensorboard") for path in workdir.glob("tensorboard/*/*/*"))
    assert [str(run)[:-7] for run in runs] == [
        *(f"dispel/d/seed_{seed}-tau={tau}" for seed in (0, 1) for tau in (0.1, 0.5)),
        *(f"erm/d/seed_{seed}" for seed in (0, 1)),
    ]
    for run in runs:
        (stage,) = workdir.glob(f"stages/{run.parts[0]}-{run.name[-6:]}*")
        copies = {file.name: file.read_bytes() for file in (workdir / "tensorboard" / run).iterdir()}
        assert copies == {file.name: file.read_bytes() for file in stage.glob("events*")} != {}

    # Seeds score different images, which the interval must recognise from one seed to the next.
    for run in results.read_runs(storage.resolve(workdir)).itertuples():
        table = pd.read_parquet(str(run.path.with_suffix(".parquet")))
        scored = load_data(folder, target="d", seed=run.seed, image_size=12).target
        np.testing.assert_array_equal(table.id, scored.digests)
        assert (table.label == table.predicted).mean() == run.accuracy
        assert list(table.predicted) == [CLASSES[logits.argmax()] for logits in table.logits]


def test_a_failed_run_is_reported_and_the_rest_go_on(folder, tmp_path, capsys, trained):
    options = ("--algorithms=erm,global_mask", "--grid=algorithm.lr=1e30,0.03", "--config.data.target=d")
    outcome = json.loads(
        command(capsys, *arguments(folder, tmp_path, *options, "--seeds=0", "--json"), status=1)
    )
    assert [failure["run"] for failure in outcome["failed"]] == [
        "erm on d, seed 0, lr=1e30",
        "global_mask on d, seed 0, lr=1e30",
    ]
    assert [(entry["seeds"], entry["failed"]) for entry in outcome["report"]] == [(1, 1), (1, 1)]
    assert len(trained) == len(set(trained)) == 3
    assert "Failed: ERM on d, seed 0. With lr=1e30: erm diverged" in command(capsys, "report", tmp_path)


@pytest.mark.full
def test_leave_one_out_chooses_by_its_folds(folder, tmp_path, capsys):
    options = ("--grid=algorithm.lr=1e-9,0.03", "--config.data.sources=a,b", "--targets=d", "--seeds=0")
    outcome = command(capsys, *arguments(folder, tmp_path, *options, "--selection=leave-one-out", "--json"))
    folds = [json.loads(path.read_text()) for path in tmp_path.glob("folds/*.json")]
    assert sorted((*fold["sources"], fold["target"]) for fold in folds) == [("a", "b")] * 2 + [("b", "a")] * 2
    total = {lr: sum(f["accuracy"] for f in folds if f["settings"]["lr"] == lr) for lr in (1e-9, 0.03)}
    assert total[0.03] > total[1e-9]
    (entry,) = json.loads(outcome)["report"]
    assert "--config.algorithm.lr=0.03" in entry["chosen"][0]["command"]


def test_draws_on_different_seeds_share_a_row(folder, tmp_path, capsys):
    sweep.record(plan(folder, "erm", trials=3, seeds=(0, 1)), str(tmp_path), {})
    assert {key: entry["missing"] for key, entry in cells(capsys, tmp_path).items()} == {("erm", "d"): 6}


def test_a_grid_over_the_data_never_scores_a_source(folder):
    jobs = plan(folder, "erm", grid=["data.image_size=8,12", "data.sources=a,[a,b]"], targets="")
    found = {(job.data.sources.image_size, job.data.sources.names, job.data.target.name) for job in jobs}
    sources = {("a",): "bcd", ("a", "b"): "cd"}
    assert found == {(size, own, target) for size in (8, 12) for own in sources for target in sources[own]}


@pytest.mark.full
def test_one_command_makes_the_single_source_table(folder, tmp_path, capsys):
    text = command(capsys, *arguments(folder, tmp_path, "--single-source", "--seeds=0"))
    rows = [line.split()[4:8] for line in text.splitlines() if line.startswith("ERM (trained on")]
    assert [row.index("source") for row in rows] == [0, 1, 2, 3]
    assert (
        len(list((tmp_path / "stages").glob("erm-*"))) == 4
        and len(list(tmp_path.glob("results/*.json"))) == 12
    )


def test_in_an_ablation_draws_stay_with_their_grid_point(folder, tmp_path, capsys):
    jobs = plan(folder, "erm", grid=["algorithm.steps=2,3"], trials=3)
    sweep.record(jobs, str(tmp_path), {})
    missing = {name: entry["missing"] for (name, _), entry in cells(capsys, tmp_path, "--ablation").items()}
    assert missing == {"erm [steps=2]": 3, "erm [steps=3]": 3}


def test_tensorboard_gets_the_settings_and_final_scores(folder, tmp_path, capsys):
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

    flags = arguments(folder, tmp_path, "--config.data.target=d", "--json")[1:]
    result, values = json.loads(command(capsys, *flags)), {}
    content = (tmp_path / "stages" / result["stage"] / "events.out.tfevents.1.dgjax").read_bytes()
    while content:
        end = 12 + int.from_bytes(content[:8], "little")
        values |= {value.tag: value for value in Event.FromString(content[12:end]).summary.value}
        content = content[end + 4 :]
    start = HParamsPluginData.FromString(values["_hparams_/session_start_info"].metadata.plugin_data.content)
    assert start.session_start_info.hparams["lr"].number_value == 0.03
    assert values["final/target/d"].simple_value == pytest.approx(result["accuracy"])
    assert values["final/validation"].simple_value == pytest.approx(result["validation_accuracy"])
