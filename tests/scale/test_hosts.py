"""One device, four devices, and two real processes of two devices each, on loopback."""

import contextlib
import json
import math
import pathlib
import re
import signal
import socket
import types
from unittest import mock

import jax
import pytest

from dgjax.algorithms.core.interface import Algorithm, Task
from dgjax.cli.options import _join
from dgjax.config import load_config
from dgjax.data.batches import Reader
from dgjax.errors import ConfigError
from dgjax.nets import ops
from dgjax.runtime import devices, storage
from dgjax.training.folder.checkpoints import Checkpoints
from dgjax.training.step.steps import check_divisible
from tests.scale.processes import Process, assert_same_run, at_step, train
from tests.support import ROOT

NAMES = ("erm", "coral", "dispel", "lrdg")
ROUNDING = 2e-5


@contextlib.contextmanager
def spying(owner, name, note):
    """Calls `note(result, *arguments)` after each call of a function."""
    original = getattr(owner, name)

    def spy(*arguments, **options):
        note(result := original(*arguments, **options), *arguments)
        return result

    with mock.patch.object(owner, name, spy):
        yield


def watched(name, data, workdir, *flags):
    """A run, with what it compiled for its steps, read, wrote and saved."""
    seen = {"steps": [], "reads": [], "writes": [], "sliced": []}

    def compiled(step, lowered):
        if not step.as_text().startswith("HloModule jit_step"):
            return
        gathers = re.findall(r"= (.+?) (?:all-gather|all-to-all)(?:-start)?\(", step.as_text())
        sizes = [math.prod(json.loads(dims)) for each in gathers for dims in re.findall(r"\[[\d,]*\]", each)]
        seen["steps"].append({"flops": step.cost_analysis()["flops"], "gathered": max(sizes, default=0)})

    def saved(_, checkpoints, step, tree, progress):
        parts = {"params": tree[0].params, "optimizer": tree[0].optimizer}
        seen["sliced"] = [
            k for k, v in parts.items() if not all(x.is_fully_replicated for x in jax.tree.leaves(v))
        ]

    with (
        ops.stock(),  # one device's own convolutions do another number of operations
        spying(jax.stages.Lowered, "compile", compiled),
        spying(Checkpoints, "save", saved),
        spying(Reader, "__call__", lambda *_: seen["reads"].append(1)),
        spying(storage, "write_bytes", lambda _, path, content: seen["writes"].append(str(path))),
    ):
        return train(name, data, workdir, *flags) | seen


def every_algorithm(data, workdir):
    return {name: watched(name, data, workdir) for name in NAMES}


def on_four_devices(data, root):
    refused = train("lrdg", data, root / "refused", "--config.algorithm.batch_size=10")
    return every_algorithm(data, root / "runs") | {"refused": refused}


def on_a_host(data, root, port, index):
    first = watched("erm", data, root / "runs", f"--distributed=127.0.0.1:{port},2,{index}")
    runs = every_algorithm(data, root / "runs") | {"erm": first}
    with at_step(3, lambda: index and signal.raise_signal(signal.SIGTERM)):
        runs["stopped"] = watched("coral", data, root / "stopped", "--shard-state")
    return runs | {"apart": train("coral", data, root / f"disk{index}")}


@pytest.fixture(scope="module")
def one(folder, tmp_path_factory):
    return Process(every_algorithm, folder, tmp_path_factory.mktemp("one")).result()


@pytest.fixture(scope="module")
def four(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("four")
    return Process(on_four_devices, folder, root, devices=4, DGJAX_CACHE=str(root / "cache")).result()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def hosts(folder, root):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    disks = [{"DGJAX_CACHE": str(root / f"cache{i}"), "COMPILED": str(root / f"compiled{i}")} for i in (0, 1)]
    both = [Process(on_a_host, folder, root, port, i, devices=2, **disk) for i, disk in enumerate(disks)]
    try:
        return [host.result() for host in both]
    finally:
        both[1].kill()


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_devices_and_hosts_do_not_change_the_result(name, one, four, hosts):
    for run in (four, *hosts):
        assert_same_run(one[name], run[name], ROUNDING)
    assert [hosts[0][name]["hardware"][key] for key in ("hosts", "devices")] == [2, 4]


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_work_divides_and_no_image_is_gathered(name, one, four, hosts):
    assert one[name]["steps"]
    for run in (four, hosts[0]):
        for whole, part in zip(one[name]["steps"], run[name]["steps"], strict=True):
            assert part["flops"] < 0.28 * whole["flops"]
            assert part["gathered"] < 12 * 12 * 3


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_each_host_reads_half_and_only_the_first_writes(name, four, hosts, root):
    assert [2 * len(host[name]["reads"]) for host in hosts] == [len(four[name]["reads"])] * 2
    first, second = ([path for path in host[name]["writes"] if str(root / "runs") in path] for host in hosts)
    assert first
    assert not second


@pytest.mark.full
def test_no_cpu_host_keeps_a_compiled_program_even_in_a_chosen_folder(hosts, root):
    assert not list(root.glob("compiled*/*"))


@pytest.mark.full
def test_a_signal_to_one_host_saves_both_and_one_device_continues(one, hosts, folder, root):
    assert [host["stopped"]["status"] for host in hosts] == [143, 143]
    assert hosts[0]["stopped"]["sliced"] == ["params", "optimizer"]
    resumed = Process(watched, "coral", folder, root / "stopped").result()
    assert "resuming at step 10 of 12" in resumed["said"]
    assert_same_run(one["coral"], resumed, ROUNDING)


@pytest.mark.full
def test_hosts_without_a_common_folder_are_told_before_training(hosts):
    for host in hosts:
        assert host["apart"]["status"] == 2
        assert "one --workdir" in host["apart"]["said"]


@pytest.mark.full
def test_a_batch_that_does_not_divide_is_refused_before_any_stage(four):
    assert four["refused"]["status"] == 2
    assert "batch_size of 10 does not divide over 4 devices. Set it to 8 or 12." in four["refused"]["said"]
    assert "training for" not in four["refused"]["said"]


def refusals(algorithm, task):
    for parent in algorithm.parents(task).values():
        if isinstance(parent, Algorithm):
            yield from refusals(parent, task)
    try:
        check_divisible(algorithm.name, algorithm.plan(task))
    except ConfigError as error:
        yield str(error)


@pytest.mark.parametrize(("count", "nearest"), [(4, "8 or 12"), (8, "8 or 16")])
@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*_*.py")), ids=lambda path: path.stem)
def test_of_the_papers_batches_only_lrdgs_second_stage_does_not_divide(config, count, nearest, monkeypatch):
    monkeypatch.setattr(devices, "mesh", lambda: types.SimpleNamespace(size=count))
    task = Task(("x", "y"), ("a", "b", "c"), (1000,) * 3, 224)
    lrdg = [f"lrdg's batch_size of 10 does not divide over {count} devices. Set it to {nearest}."]
    for backbone in ("resnet18", "resnet50"):
        algorithm = load_config(f"{config}:backbone={backbone}").algorithm()
        assert list(refusals(algorithm, task)) == (
            lrdg if pathlib.Path(config).stem.startswith("lrdg") else []
        )


@pytest.mark.parametrize("cluster", ["127.0.0.1,2,0", "127.0.0.1:1,2,2", "127.0.0.1:1"])
def test_a_mistyped_cluster_is_refused(cluster):
    with pytest.raises(ConfigError, match="HOST:PORT,COUNT,INDEX"):
        _join(cluster)
