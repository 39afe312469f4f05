"""Sweeps on a real Ray, which listens on loopback only, against the same sweeps in this process."""

import contextlib
import importlib.util
import ipaddress
import json
import os
import socket
import subprocess
import sys
import tempfile
import time

import pytest

from tests.experiments.records import command
from tests.support import ROOT

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray, from the ray extra")
HERE = ROOT / "tests" / "experiments"
PATIENCE = 900  # seconds


def arguments(folder, workdir, *more):
    config = [f"--config={HERE / 'tiny_config.py'}", f"--config.data.root={folder}"]
    return ["sweep", *config, "--targets=d", "--seeds=0", f"--workdir={workdir}", "--json", *more]


def results_in(workdir):
    results = {path.name: json.loads(path.read_text()) for path in workdir.glob("results/*.json")}
    return {name: (result["targets"], result["validation_accuracy"]) for name, result in results.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def family(process):
    import ray  # noqa: F401, I001  (it brings psutil)
    import psutil

    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def kill(process):
    if process.poll() is None:
        for member in family(process):
            with contextlib.suppress(Exception):
                member.kill()
    process.wait()


def exposed(process):
    """The command lines of a process and its descendants, and every address that they have a socket on."""
    commands = []
    addresses = set()
    for member in family(process):
        with contextlib.suppress(Exception):
            commands.append(" ".join(member.cmdline()))
            for connection in member.net_connections():
                addresses |= {
                    end.ip.removeprefix("::ffff:") for end in (connection.laddr, connection.raddr) if end
                }
    return commands, addresses


def assert_private(process):
    commands, addresses = exposed(process)
    assert any("raylet" in each for each in commands)
    assert not any("dashboard/dashboard.py" in each or "client.server" in each for each in commands)
    assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses), addresses


@pytest.fixture
def start(tmp_path):
    """Starts Python with some arguments, and in the end kills whatever is left of it."""
    with contextlib.ExitStack() as stack:
        short = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # for the names of Ray's sockets
        shared = {"NOTES": str(tmp_path), "RAY_TMPDIR": short, "PYTHONPATH": str(ROOT)}
        shared |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            "LOKY_MAX_CPU_COUNT": "1",
        }

        def start(name, *words, **environment):
            out = stack.enter_context((tmp_path / f"{name}.out").open("w"))
            err = stack.enter_context((tmp_path / f"{name}.err").open("w"))
            environment = os.environ | shared | environment
            process = subprocess.Popen([sys.executable, *words], stdout=out, stderr=err, env=environment)
            stack.callback(kill, process)
            return process

        yield start


def finished(driver, tmp_path, status=0):
    driver.wait(PATIENCE)
    said = (tmp_path / "driver.err").read_text()
    assert driver.returncode == status, said
    assert "fork()" not in said and "Traceback" not in said
    return json.loads((tmp_path / "driver.out").read_text()), said


def assert_taken_over(tmp_path):
    """One process took the first steps of the lost stage, and another went on from a checkpoint."""
    lost = (tmp_path / "lost").read_text()
    steps = {}
    for stage, step, pid in map(str.split, (tmp_path / "steps").read_text().splitlines()):
        if stage == lost:
            steps.setdefault(pid, []).append(int(step))
    first, second = steps.values()
    assert first == list(range(12)) and second[0] > 0 and second[-1] == 19


SWEEP = ("-m", "dgjax.main")
PLUGIN = (f"--plugin={HERE / 'ray_plugin.py'}", "--checkpoint-seconds=0")


@needs_ray
@pytest.mark.full
def test_a_local_ray_replaces_a_dead_worker_and_gives_a_plain_sweeps_results(folder, tmp_path, capsys, start):
    search = ("--search=3", "--halving")
    command(capsys, *arguments(folder, tmp_path / "plain", "--algorithms=erm,global_mask", *search))
    sweep = arguments(
        folder, tmp_path / "ray", "--algorithms=global_mask,erm,mine", "--ray", *search, *PLUGIN
    )
    driver = start("driver", *SWEEP, *sweep, FATE="die")
    until(lambda: (tmp_path / "steps").exists() or driver.poll() is not None)
    assert driver.poll() is None, (tmp_path / "driver.err").read_text()
    assert_private(driver)
    members = family(driver)
    outcome, said = finished(driver, tmp_path)

    assert "died, so erm on d, seed 0 is tried again" in said and "resource busy" in said
    assert_taken_over(tmp_path)
    assert {entry["algorithm"] for entry in outcome["report"]} == {"erm", "global_mask", "mine"}
    assert len(results_in(tmp_path / "plain")) == 2
    assert results_in(tmp_path / "plain").items() <= results_in(tmp_path / "ray").items()
    workers = {line.split()[2] for line in (tmp_path / "steps").read_text().splitlines()}
    assert len(workers) == 2 and str(driver.pid) not in workers  # the second did all the rest
    until(lambda: not any(each.is_running() and each.status() != "zombie" for each in members))


@needs_ray
@pytest.mark.full
def test_a_node_that_is_killed_in_a_stage_is_taken_over_by_one_that_joins(folder, tmp_path, capsys, start):
    command(capsys, *arguments(folder, tmp_path / "plain", "--algorithms=erm"))
    port = free_port()
    node = ("-m", "dgjax.experiments.ray_node", "--node-ip-address=127.0.0.1", "--block")
    node += ("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0")
    join = (*node, "--num-cpus=1", f"--address=127.0.0.1:{port}")
    head = start("head", *node, "--num-cpus=0", "--head", f"--port={port}")
    until(lambda: "Ray runtime started" in (tmp_path / "head.out").read_text() or head.poll() is not None)
    doomed = start("doomed", *join, FATE="stall")
    sweep = arguments(folder, tmp_path / "ray", "--algorithms=erm,fatal", f"--ray=127.0.0.1:{port}", *PLUGIN)
    driver = start("driver", *SWEEP, *sweep)
    until(lambda: (tmp_path / "lost").exists() or any(p.poll() is not None for p in (driver, doomed)))
    assert (tmp_path / "lost").exists(), [path.read_text() for path in tmp_path.glob("*.err")]
    assert_private(head)
    assert_private(doomed)
    kill(doomed)
    start("spare", *join)
    outcome, _ = finished(driver, tmp_path, status=1)

    assert_taken_over(tmp_path)
    (failure,) = outcome["failed"]
    assert failure["run"] == "fatal on d, seed 0" and "Its worker died 3 times" in failure["error"]
    assert results_in(tmp_path / "ray") == results_in(tmp_path / "plain") != {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ray", "--worker=0/2"], "Leave --worker out"),
        (["--ray", "--distributed"], "Leave --distributed out"),
        pytest.param(["--ray=ray://127.0.0.1:10001"], "takes the HOST:PORT", marks=needs_ray),
        pytest.param(["--ray=127.0.0.1:PORT"], "No Ray cluster answers at 127.0.0.1:", marks=needs_ray),
    ],
)
def test_mistakes_are_named_before_ray_starts(folder, tmp_path, capsys, options, message):
    with socket.socket() as silent:  # bound, so the port is ours, and not listening
        silent.bind(("127.0.0.1", 0))
        options = [option.replace("PORT", str(silent.getsockname()[1])) for option in options]
        assert message in command(capsys, *arguments(folder, tmp_path / "runs", *options), status=2)
    assert not (tmp_path / "runs").exists()


def test_without_ray_the_extra_is_named(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert '".[ray]"' in command(capsys, *arguments(folder, tmp_path, "--ray"), status=2)
