"""Signals, damage, full disks and rival commands. Each run must end as an undisturbed one does."""

import errno
import json
import pathlib
import shutil
import signal
from unittest import mock

import jax
import pytest

from dgjax.training import stages
from dgjax.training.folder import locks
from dgjax.training.folder.checkpoints import Checkpoints
from dgjax.training.interrupts import Interrupts
from tests.scale.processes import Process, assert_same_run, at_step, train

EVERY_STEP = "--checkpoint-seconds=0"


@pytest.fixture(scope="module", autouse=True)
def compile_once():
    """Every run here has the same small step, which the persistent cache would think too quick to keep."""
    before = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    yield
    jax.config.update("jax_persistent_cache_min_compile_time_secs", before)


@pytest.fixture(scope="module")
def plain(folder, tmp_path_factory):
    return train("coral", folder, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def saved_at_5_and_7(folder, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("stopped")
    for step in (5, 7):
        with at_step(step, lambda: signal.raise_signal(signal.SIGINT)):
            assert train("coral", folder, workdir)["status"] == 130
    return workdir


@pytest.fixture
def stage(saved_at_5_and_7, tmp_path):
    """An unfinished stage, in the work folder `tmp_path`."""
    shutil.copytree(saved_at_5_and_7, tmp_path, dirs_exist_ok=True)
    return next(tmp_path.glob("stages/*"))


def curve(run):
    rows = (pathlib.Path(run["model"]).parent / "metrics.jsonl").read_text().splitlines()
    return [
        (row["step"], row["validation/loss"]) for row in map(json.loads, rows) if "validation/loss" in row
    ]


def test_ctrl_c_loses_no_step_and_the_finished_stage_keeps_no_optimiser(plain, folder, stage, tmp_path):
    (stage / ".killed.partial").touch()
    resumed = train("coral", folder, tmp_path)
    assert "resuming at step 7 of 12" in resumed["said"]
    assert_same_run(plain, resumed)
    assert curve(resumed) == curve(plain)
    kept = {
        "stage.json",
        "done.json",
        "model",
        "metrics.jsonl",
        *(f"events.out.tfevents.{n}.dgjax" for n in "01"),
    }
    assert {path.name for path in stage.iterdir()} - {"lock"} == kept


def test_sigterm_does_not_wait_for_a_validation(plain, folder, tmp_path):
    finished = []

    def interrupted_validation(model, sources, read):
        signal.raise_signal(signal.SIGTERM)
        finished.append(model)

    with mock.patch("dgjax.training.loop.validate", side_effect=interrupted_validation) as validate:
        with at_step(4, lambda: signal.raise_signal(signal.SIGTERM)):
            assert train("coral", folder, tmp_path)["status"] == 143
        assert validate.call_count == 0
        assert train("coral", folder, tmp_path)["status"] == 143
        assert (validate.call_count, finished) == (1, [])
    resumed = train("coral", folder, tmp_path)
    assert "resuming at step 4 of 12" in resumed["said"]
    assert_same_run(plain, resumed)
    assert curve(resumed) == curve(plain)


def test_a_signal_after_the_last_step_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt), Interrupts():
        signal.raise_signal(signal.SIGINT)


def empty_every_file(checkpoint):
    for file in filter(pathlib.Path.is_file, checkpoint.rglob("*")):
        file.write_bytes(b"")


def flip_bits(checkpoint):
    for file in checkpoint.glob("arrays/**/d/*"):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 4
        file.write_bytes(content)


def swap_in_older_arrays(checkpoint):
    """Orbax finds nothing wrong with these. Only the checksum does."""
    shutil.rmtree(checkpoint / "arrays")
    shutil.copytree(checkpoint.with_name("5") / "arrays", checkpoint / "arrays")


def truncate_arrays(checkpoint):
    for file in checkpoint.glob("arrays/**/d/*"):
        file.write_bytes(file.read_bytes()[:50])


def lose_arrays(checkpoint):
    for file in checkpoint.glob("arrays/**/d/*"):
        file.unlink()


RARER = [pytest.param(each, marks=pytest.mark.full) for each in (empty_every_file, flip_bits, lose_arrays)]


@pytest.mark.parametrize("damage", [swap_in_older_arrays, truncate_arrays, *RARER])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, plain, folder, stage, tmp_path):
    damage(stage / "checkpoints/7")
    with at_step(7, lambda: signal.raise_signal(signal.SIGINT)):
        said = train("coral", folder, tmp_path)["said"]
    assert f"warning: The checkpoint {stage / 'checkpoints/7'} is damaged" in said
    assert "resuming at step 5" in said
    resumed = train("coral", folder, tmp_path)
    assert "resuming at step 7" in resumed["said"]  # the damaged one has been replaced
    assert_same_run(plain, resumed)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("UNAVAILABLE: Error reading: HTTP response code: 503"),
        OSError(errno.EIO, "I/O"),
        MemoryError(),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_neither_skipped_nor_deleted(error, folder, stage, tmp_path):
    with mock.patch("orbax.checkpoint.CheckpointManager.restore", side_effect=error):
        failed = train("coral", folder, tmp_path, EVERY_STEP)
    assert failed["status"] == 2 and "Nothing was deleted" in failed["said"]
    assert sorted(path.name for path in (stage / "checkpoints").iterdir()) == ["5", "7"]


def test_a_file_that_seems_missing_for_a_moment_is_not_damage(folder, stage, tmp_path):
    restore, errors = Checkpoints._restore, [FileNotFoundError()]

    def flaky(*arguments):
        if errors:
            raise errors.pop()
        return restore(*arguments)

    (stage / "stage.json").write_text("{")  # this one is damage, and is written again
    with mock.patch.object(Checkpoints, "_restore", flaky):
        assert "resuming at step 7" in train("coral", folder, tmp_path)["said"]


def with_a_full_disk(step, *command):
    """From `step` on, no file can grow past 1,000 bytes."""
    import resource

    _, hard = limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with at_step(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard))):
        result = train(*command)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return result


@pytest.mark.full
@pytest.mark.parametrize("flags", [[EVERY_STEP], []], ids=["at a checkpoint", "at the end"])
def test_a_full_disk_is_one_clear_error_and_keeps_what_was_saved(flags, plain, folder, stage, tmp_path):
    process = Process(with_a_full_disk, 8, "coral", folder, tmp_path, *flags)
    full = process.result()
    assert full["status"] == 2
    assert f"error: Cannot write {stage}" in full["said"]
    assert "File too large" in full["said"]
    assert "Traceback" not in full["said"] + process.log
    resumed = train("coral", folder, tmp_path)
    assert "resuming at step 7" in resumed["said"]
    assert_same_run(plain, resumed)


@pytest.mark.full
def test_a_second_command_waits_for_the_stage_and_then_reuses_it(plain, folder, tmp_path):
    rivals = []

    def start_a_rival():
        rivals.append(Process(rival, folder, tmp_path))
        assert rivals[0].until((tmp_path / "waiting").exists)

    with at_step(2, start_a_rival):
        first = train("coral", folder, tmp_path)
    second = rivals[0].result()
    assert "Waiting for another command" in second["said"]
    assert "training for" not in second["said"]
    assert_same_run(plain, first)
    assert_same_run(plain, second)


def rival(folder, workdir):
    with mock.patch.object(locks.random, "uniform", lambda *_: (workdir / "waiting").touch() or 0.1):
        return train("coral", folder, workdir)


def test_a_filesystem_without_locks_gets_a_lease(tmp_path):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no locks")), locks.holding(tmp_path):
        assert len(list(tmp_path.glob("lease-*"))) == 1
    assert not list(tmp_path.glob("lease-*"))


def test_checkpoints_go_even_if_their_command_died_on_finishing(folder, stage, tmp_path):
    with mock.patch.object(stages, "_drop_checkpoints", side_effect=KeyboardInterrupt):
        train("coral", folder, tmp_path)
    assert (stage / "done.json").exists()
    assert (stage / "checkpoints").exists()
    assert train("coral", folder, tmp_path)["status"] == 0
    assert not (stage / "checkpoints").exists()


@pytest.mark.parametrize("record", ["stage.json", "checkpoints/7/record/metadata", "done.json"])
def test_a_newer_format_is_refused_by_name_and_left_alone(record, folder, stage, tmp_path):
    if record == "done.json":
        shutil.copy(stage / "stage.json", stage / record)
    (stage / record).write_text(json.dumps(json.loads((stage / record).read_text()) | {"version": 99}))
    refused = train("coral", folder, tmp_path)
    assert refused["status"] == 2
    assert all(words in refused["said"] for words in (f"error: {stage}", "version 99", "Upgrade dgjax"))
    assert sorted(path.name for path in (stage / "checkpoints").iterdir()) == ["5", "7"]
