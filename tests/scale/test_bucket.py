"""Work folders and prepared data on gs://, through the real gcsfs, Orbax and TensorStore."""

import contextlib
import signal
import time

import pytest

import dgjax
from dgjax.main import main
from dgjax.runtime import storage
from dgjax.training.folder import locks
from tests.scale import bucket
from tests.scale.processes import Process, assert_same_run, at_step, train

pytestmark = pytest.mark.full
HOME = f"gs://{bucket.NAME}"


@pytest.fixture
def server():
    with bucket.serve() as server:
        yield server


def in_the_bucket(server, function, *arguments):
    return Process(_connected, server.url, function, *arguments).result()


def _connected(url, function, *arguments):
    bucket.use(url)
    return function(*arguments)


def prepare_and_begin(folder):
    assert main(["data", str(folder), f"--prepare={HOME}/data", "--quiet"]) == 0
    with at_step(3, lambda: signal.raise_signal(signal.SIGTERM)):
        return train("coral", f"{HOME}/data", f"{HOME}/runs", "--checkpoint-seconds=0")


def resume(copy):
    result = train("coral", f"{HOME}/data", f"{HOME}/runs", "--checkpoint-seconds=0")
    assert result["status"] == 0, result["said"]
    dgjax.save(dgjax.load(result["model"]), copy)
    return result | {"model": str(copy)}


def test_a_run_in_a_bucket_survives_its_machine_and_a_half_written_checkpoint(server, folder, tmp_path):
    stopped = in_the_bucket(server, prepare_and_begin, folder)
    assert stopped["status"] == 143, stopped["said"]
    commits = sorted(name for name in server.objects if name.split("/")[4:][1:] == ["commit_success.txt"])
    assert [name.split("/")[4] for name in commits] == ["2", "3"]
    del server.objects[commits[-1]]  # as if the machine had gone just before this upload
    resumed = in_the_bucket(server, resume, tmp_path / "copy")
    assert "resuming at step 2 of 12" in resumed["said"]
    assert_same_run(Process(train, "coral", folder, tmp_path / "local").result(), resumed)
    assert not [name for name in server.objects if "/checkpoints" in name or "/lease-" in name]


def test_a_checkpoint_that_the_bucket_withholds_is_kept(server, folder, monkeypatch):
    """It answers 403 and not 503, which the clients would try again for minutes."""
    assert in_the_bucket(server, prepare_and_begin, folder)["status"] == 143
    before, read = {name for name in server.objects if "/checkpoints/" in name}, bucket.Handler.read

    def withholding(handler, name):
        return (403, {}, {}) if "/checkpoints/3/" in name and "/d/" in name else read(handler, name)

    monkeypatch.setattr(bucket.Handler, "read", withholding)
    failed = in_the_bucket(server, train, "coral", f"{HOME}/data", f"{HOME}/runs", "--checkpoint-seconds=0")
    assert failed["status"] == 2 and "Nothing was deleted" in failed["said"], failed["said"]
    assert before <= server.objects.keys()


def name_the_client():
    path = storage.resolve(f"{HOME}/file")
    storage.write_bytes(path, b"")
    return [type(path._backend.fs(path)).__name__, *bucket.Control.asked]


def test_the_client_is_the_one_that_users_get_and_asks_for_the_layout(server):
    assert in_the_bucket(server, name_the_client) == ["ExtendedGcsFileSystem", bucket.NAME]


def share_a_stage():
    import gcsfs

    folder, other_machine = storage.resolve(f"{HOME}/stage"), gcsfs.GCSFileSystem(skip_instance_cache=True)

    def free():
        with contextlib.ExitStack() as held:
            return locks._lease(folder, held)

    storage.write_bytes(folder / "stage.json", b"")
    list(folder.iterdir())
    with other_machine.open(f"{folder}/done.json", "wb") as file:
        file.write(b"{}")
    seen = {"another machine's file is seen": storage.exists(folder / "done.json")}
    with locks.holding(folder):
        seen["a lease keeps others out"] = not free()
    seen["a released lease does not"] = free()
    storage.write_bytes(folder / "lease-of-the-dead", str(time.time() - locks.LEASE_SECONDS - 1).encode())
    return seen | {"nor does one that ran out": free()}


def test_commands_on_different_machines_share_a_stage(server):
    seen = in_the_bucket(server, share_a_stage)
    assert all(seen.values()), seen


def try_buckets(folder, names):
    return [train("coral", folder, f"gs://{name}/runs") for name in names]


def test_a_missing_or_forbidden_bucket_is_one_clear_error(server, folder):
    names = ("missing", "private")
    for name, run in zip(names, in_the_bucket(server, try_buckets, folder, names), strict=True):
        assert run["status"] == 2
        assert f"gs://{name}/runs" in run["said"].partition("error: Cannot")[2]
