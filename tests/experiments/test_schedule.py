"""How commands share a sweep. Training is replaced here by a mark in the stage's folder."""

import contextlib
import threading

import filelock
import pytest

from dgjax.errors import TrainingError
from dgjax.experiments import schedule, sweep
from dgjax.runtime import storage
from dgjax.training.keys.graph import Stage
from dgjax.training.loop import Options
from tests.experiments.test_sweep import plan


@pytest.fixture
def trained(monkeypatch):
    """The stages that were trained, in order. One with an lr of 9 diverges."""
    stages = []
    done = set()

    def finish(stage, data, options):
        assert all(parent.finished for parent in stage.walk() if parent is not stage)
        stages.append(stage)
        if stage.algorithm.lr == 9:
            raise TrainingError("It diverged.")
        done.add(stage.key)

    def score(job, workdir, options):
        done.add(job.result)

    monkeypatch.setattr(schedule, "finish", finish)
    monkeypatch.setattr(schedule, "_score", score)
    monkeypatch.setattr(Stage, "finished", property(lambda stage: stage.key in done))
    monkeypatch.setattr(sweep.Job, "finished", lambda job, workdir: job.result in done)
    monkeypatch.setattr(schedule.random, "uniform", lambda *_: 0.01)
    return stages


def commands(count, jobs, workdir):
    return [schedule.Schedule(jobs, storage.resolve(workdir), live=False) for _ in range(count)]


def execute(command, workdir):
    schedule.execute(command, storage.resolve(workdir), Options())


def test_commands_train_every_stage_once_and_after_its_parents(folder, tmp_path, trained):
    grid = ["algorithm.lambda2=1,2"]
    jobs = plan(folder, "dispel,erm,lrdg", grid=grid, targets="cd", seeds=(0, 1), workdir=tmp_path)
    rivals = commands(4, jobs, tmp_path)
    threads = [threading.Thread(target=execute, args=(each, tmp_path)) for each in rivals]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    # For each target and seed: ERM, DISPEL, two of LRDG, and their three classifiers.
    assert len(trained) == len({stage.key for stage in trained}) == 4 * 7
    assert all(job.finished(tmp_path) for job in jobs)
    assert not any(each.pending or each.failed for each in rivals)


def test_a_held_stage_is_passed_over_and_taken_when_its_holder_dies(folder, tmp_path, trained, monkeypatch):
    jobs = plan(folder, "erm,dispel", seeds=(0, 1), workdir=tmp_path)
    with contextlib.ExitStack() as holder:
        holder.enter_context(filelock.FileLock(str(jobs[0].stage.folder / "lock")))
        monkeypatch.setattr(schedule.time, "sleep", lambda _: holder.close())
        execute(*commands(1, jobs, tmp_path), tmp_path)
    assert [stage.key for stage in trained] == [jobs[i].stage.key for i in (2, 3, 0, 1)]


def test_a_failure_is_shared_by_running_commands_and_tried_again_by_the_next(folder, tmp_path, trained):
    jobs = plan(folder, "erm,dispel", grid=["algorithm.base.lr=9,0.1"], workdir=tmp_path)
    for each in commands(2, jobs, tmp_path):
        execute(each, tmp_path)
        assert set(each.failed) == {jobs[0], jobs[2]}
    assert len(trained) == 3
    execute(*commands(1, jobs, tmp_path), tmp_path)
    assert [stage.key for stage in trained[3:]] == [jobs[0].stage.key]
