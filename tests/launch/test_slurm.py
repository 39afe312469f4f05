"""The Slurm script against stand-ins for srun, scancel and scontrol."""

import subprocess

import pytest

from tests.support import ROOT


def submit(programs, *arguments):
    environment = {"PATH": str(programs.folder), "SLURM_JOB_ID": "17", "SLURM_CPUS_PER_TASK": "8"}
    command = ["bash", ROOT / "launch/slurm.sh", *arguments]
    return subprocess.run(
        command, env=environment, cwd=programs.folder, capture_output=True, text=True, timeout=60
    )


def interrupt(programs, signal, then):
    """The script gets `signal`, and the tasks do `then` once scancel has signalled them."""
    programs("scancel", 'test "${*: -2}" = "--signal=TERM 17" && : >signalled')
    programs("scontrol", 'echo "$@"; : >requeued')
    wait = "await() { for _ in {1..200}; do test -e $1 && return; sleep 0.05; done; exit 137; }"
    programs("srun", f"{wait}; sleep 0.2; kill -{signal} $PPID; await signalled; {then}")
    done = submit(programs, "--config=configs/demo.py")
    return done.returncode, done.stdout.splitlines()


def test_arguments_and_status_pass_through(programs):
    programs("srun", 'printf "%s\\0" "$@"; exit 2')
    programs("scontrol", "echo requeued")
    arguments = ["sweep", "--config.data.root=my photos", 'it\'s "$HOME" *']
    done = submit(programs, *arguments)
    assert done.returncode == 2
    assert done.stdout.split("\0")[2:] == ["dgjax", *arguments, "--distributed", ""]


@pytest.mark.parametrize(
    ("signal", "then", "expected"),
    [
        ("USR1", "sleep 0.2; echo saved; exit 143", (143, ["saved", "requeue 17"])),
        ("USR1", "echo finished", (0, ["finished"])),
        ("TERM", "sleep 0.2; echo saved; exit 143", (143, ["saved"])),
        ("USR1", "kill -TERM $PPID; echo saved; exit 143", (143, ["saved"])),
    ],
    ids=["time limit", "finished just in time", "cancelled", "cancelled at the time limit"],
)
def test_the_tasks_save_before_the_job_ends_or_is_requeued(programs, signal, then, expected):
    assert interrupt(programs, signal, then) == expected


def test_a_save_that_hangs_does_not_cost_the_requeue(programs):
    (programs.folder / "sleep").rename(programs.folder / "real-sleep")
    programs("sleep", 'test "$1" = 1 || real-sleep "$1"')  # the script's seconds pass at once
    assert interrupt(programs, "USR1", "await requeued; echo killed")[1] == ["requeue 17", "killed"]
