"""The Slurm script against stand-ins for srun and scontrol."""

import subprocess

from tests.support import ROOT


def submit(programs, *arguments):
    environment = {"PATH": str(programs.folder), "SLURM_JOB_ID": "17", "SLURM_CPUS_PER_TASK": "8"}
    command = ["bash", ROOT / "launch/slurm.sh", *arguments]
    return subprocess.run(
        command, env=environment, cwd=programs.folder, capture_output=True, text=True, timeout=60
    )


def test_arguments_and_status_pass_through(programs):
    programs("srun", 'printf "%s\\0" "$@"; exit 2')
    programs("scontrol", "echo requeued")
    arguments = ["sweep", "--config.data.root=my photos", 'it\'s "$HOME" *']
    done = submit(programs, *arguments)
    assert done.returncode == 2
    assert done.stdout.split("\0")[2:] == ["dgjax", *arguments, "--distributed", ""]


def test_the_time_limit_requeues_the_job_and_waits_for_its_save(programs):
    programs("srun", "sleep 0.2; kill -USR1 $PPID; until test -e asked; do sleep 0.05; done; exit 143")
    programs("scontrol", 'echo "$@"; : >asked')
    done = submit(programs, "--config=configs/demo.py")
    assert (done.returncode, done.stdout) == (143, "requeue 17\n")
