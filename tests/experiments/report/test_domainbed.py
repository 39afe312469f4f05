"""DomainBed's three rules, restated over one dense array, against the reader of its folders."""

import itertools
import json

import numpy as np
import pytest

from tests.experiments.records import cells, command

DOMAINS = ("location_100", "location_38", "location_43", "location_46")
HELD_OUT = [(i,) for i in range(4)] + list(itertools.combinations(range(4), 2))
SEEDS, TRIALS, STEPS = 2, 3, 3


def write_run(folder, accuracies, held_out, seed=0, trial=0, algorithm="ERM", **hparams):
    """`accuracies` is [step, in or out, environment]."""
    args = dict(dataset="TerraIncognita", algorithm=algorithm, test_envs=held_out)
    shared = {
        "args": args | dict(trial_seed=seed, hparams_seed=trial),
        "hparams": {"resnet18": False} | hparams,
    }
    records = (
        {f"env{i}_{part}_acc": at[p, i] for p, part in enumerate(("in", "out")) for i in range(4)}
        | shared
        | {"step": 300 * step}
        for step, at in enumerate(accuracies)
    )
    folder.mkdir()
    (folder / "results.jsonl").write_text("".join(json.dumps(r, sort_keys=True) + "\n" for r in records))
    (folder / "done").write_text("done")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("domainbed"), np.random.default_rng(0)
    accuracy = rng.integers(0, 3, (SEEDS, len(HELD_OUT), TRIALS, STEPS, 2, 4)) / 4  # coarse, so ties abound
    for target in range(4):
        accuracy[:, target, ..., 0, target] = rng.random((SEEDS, TRIALS, STEPS))
    for seed, run, trial in np.ndindex(accuracy.shape[:3]):
        write_run(folder / f"{rng.integers(2**60):x}", accuracy[seed, run, trial], HELD_OUT[run], seed, trial)
    return folder, accuracy


def scores(accuracy, rule, target):
    """[trial, step] for one seed."""
    sources = [i for i in range(4) if i != target]
    if rule == "source":
        return accuracy[target][..., 1, sources].mean(-1)
    if rule == "oracle":
        return np.where(np.arange(STEPS) == STEPS - 1, accuracy[target][..., 1, target], -1)
    return np.mean([accuracy[HELD_OUT.index(tuple(sorted((target, v))))][..., 0, v] for v in sources], 0)


@pytest.mark.parametrize("rule", ["source", "leave-one-out", "oracle"])
def test_the_means_are_domainbeds(sweep, capsys, rule):
    folder, accuracy = sweep
    found = cells(capsys, folder, f"--selection={rule}")
    for target, name in enumerate(DOMAINS):
        # Reversing the trials gives ties to the highest, and argmax gives them to the earliest step.
        chosen = [
            a[target][::-1, :, 0, target].flat[scores(a, rule, target)[::-1].argmax()] for a in accuracy
        ]
        entry = found["erm", name]
        assert (entry["dataset"], entry["seeds"]) == ("terra_incognita", SEEDS)
        assert entry["mean"] == pytest.approx(np.mean(chosen))


def test_unfinished_runs_count_and_are_flagged(tmp_path, capsys):
    write_run(tmp_path / "erm", np.full((1, 2, 4), 0.5), [1])
    write_run(tmp_path / "mine", np.full((2, 2, 4), 0.75), [1], algorithm="Mine")
    write_run(tmp_path / "small", np.full((1, 2, 4), 0.25), [2], resnet18=True)
    (tmp_path / "mine" / "done").unlink()
    path = tmp_path / "mine" / "results.jsonl"
    path.write_text(path.read_text()[:-20])
    found = cells(capsys, tmp_path)
    mine = found["Mine", "location_38"]
    assert (mine["difference"]["mean"], mine["difference"]["low"]) == (0.25, None)
    assert "no `done` file" in mine["caveats"][0]
    assert (mine["backbone"], found["erm", "location_43"]["backbone"]) == ("resnet50", "resnet18")
    assert all(each["mean"] is None for each in cells(capsys, tmp_path, "--selection=leave-one-out").values())
    path.write_text('{"step": 0}\n')
    assert str(path) in command(capsys, "report", tmp_path, status=2)
