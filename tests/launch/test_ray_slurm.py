"""The script for Ray on Slurm, against stand-ins for Slurm, Ray and dgjax."""

import contextlib
import socket
import subprocess

import pytest

from tests.support import ROOT


@pytest.fixture
def port():
    """Of a stand-in head, in the range that the script takes its own from."""
    for number in range(20000, 30000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", number)):
            yield number
            return


def test_each_node_starts_once_with_the_jobs_token_and_stops_with_the_sweep(programs, port):
    answers = "case $2 in *secrets*) echo token; exit;; *socket*) echo 127.0.0.1; exit;; esac"
    node = """trap 'echo "$RAY_AUTH_TOKEN ${@: -1}" >stopped-$NODE; exit' TERM
    : >started-$NODE
    for _ in {1..600}; do sleep 0.1; done"""
    programs("python", f"{answers}\n{node}")
    programs("scontrol", "echo first; echo second; echo third")
    programs("srun", 'export NODE=${3#*=}; shift 4; exec "$@"')
    waits = "for name in first second third; do until test -e started-$name; do sleep 0.05; done; done"
    programs("dgjax", f'{waits}; printf "%s\\0" "$@"; exit 1')
    environment = {"PATH": str(programs.folder), "NODE": "first", "SLURMD_NODENAME": "first"}
    environment |= {"SLURM_JOB_ID": str(port - 20000), "SLURM_CPUS_PER_TASK": "8"}
    command = ["bash", ROOT / "launch/ray_slurm.sh", "--config.data.root=my photos"]
    done = subprocess.run(
        command, env=environment, cwd=programs.folder, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1
    assert done.stdout.split("\0") == ["sweep", "--config.data.root=my photos", f"--ray=127.0.0.1:{port}", ""]
    joined = f"token --address=127.0.0.1:{port}\n"
    assert {path.name: path.read_text() for path in programs.folder.glob("stopped-*")} == {
        "stopped-first": f"token --port={port}\n",
        "stopped-second": joined,
        "stopped-third": joined,
    }
