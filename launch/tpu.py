#!/usr/bin/env python3
"""Runs dgjax on a Cloud TPU slice, through gcloud. It needs only Python's standard library.

    python launch/tpu.py run my-slice --zone=europe-west4-b --accelerator-type=v5litepod-16 --spot \\
        --delete -- --config=configs/dispel_pacs.py --workdir=gs://BUCKET/runs

What follows `--` goes to dgjax unchanged, with --distributed added. A slice of several hosts needs gcloud's
key in your SSH agent, which is checked before anything is created.

actions:
  create   creates the slice
  install  copies this checkout's dgjax/ and configs/ to every worker, and installs them under Python 3.12
  start    starts the job, detached from your terminal, unless one is running
  logs     follows every worker's log, and exits with the job's status
  stop     sends SIGTERM, and waits for the job to save
  delete   deletes the slice
  run      create, install, start and logs

`run` recreates a pre-empted slice of its own, waits out maintenance, and resumes after a crash. Status 2, a
mistake in the command or the data, ends it. After Ctrl-C the job goes on, and the same command joins it.

This uses the Cloud TPU API, which does not support TPU7x or later. There, run `dgjax … --distributed` on each
host yourself.
"""

from __future__ import annotations

import argparse
import json
import pathlib
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence

ROOT = pathlib.Path(__file__).resolve().parent.parent
SHIPPED = ("pyproject.toml", "README.md", "LICENSE", "dgjax", "configs")
RUNTIMES = {"v5litepod": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
OLDER_RUNTIME = "tpu-ubuntu2204-base"
LOST = ("PREEMPTED", "TERMINATED")  # such a slice cannot start again, and keeps its name until deleted
INTERRUPTED = (143, 255)  # dgjax saved for a SIGTERM, or ssh lost the worker
# Any other status but this one may be a host's death, for gcloud reports only the first worker that failed:
# the dead host's 137, or a survivor's 134 or 1. It also gives 1 when it fails itself.
MISTAKE = 2
STEADY_SECONDS = 1800  # an attempt that lasts this long clears the count of crashes
SSH_FLAGS = ("--ssh-flag=-oServerAliveInterval=15", "--ssh-flag=-oConnectTimeout=20")
KEY = pathlib.Path("~/.ssh/google_compute_engine").expanduser()

# Scripts for the workers. gcloud sends one again when its connection drops, so each is safe to repeat.
# A running job holds the lock on dgjax-job/lock.
INSTALL = """set -e
mkdir -p dgjax-job
flock -n dgjax-job/lock true || { echo "A job is running, so its code stays as it is."; exit 0; }
rm -rf dgjax-job/source
mkdir dgjax-job/source
tar -xzf dgjax-source.tar.gz -C dgjax-job/source
cd dgjax-job
python3 -m pip install --quiet --user uv
test -e env/bin/python || python3 -m uv venv --python 3.12 env
python3 -m uv pip install --quiet --compile-bytecode --python env/bin/python --editable './source[tpu,ray]'
"""
START = """set -e
cd dgjax-job
job={job}
exec 9>lock
if ! flock -n 9; then
  test "$(cat command)" = "$job" && exit 0
  echo "Another job is running on this slice. Stop it first." >&2
  exit 2
fi
printf %s "$job" >command
rm -f status pid
: >log
nohup bash -c 'bash -c "cd source && exec $0" & echo $! >pid; wait $!; echo $? >status' "$job" \\
  >log 2>&1 </dev/null &
"""
FOLLOW = """cd dgjax-job && test -e log || { echo "No job has been started here." >&2; exit 2; }
flock lock true &
tail -n 100 -s 0.2 -f --pid=$! log
exit "$(cat status 2>/dev/null || echo 255)"
"""
STOP = """cd dgjax-job || exit 0
flock -n lock true || kill -TERM "$(cat pid)"
flock lock true
"""
# `run` marks a slice that it creates, so that the same command knows it again.
MARK = "mkdir -p dgjax-job && printf %s {job} >dgjax-job/created-for"
NOT_OURS = 3
IS_OURS = 'test "$(cat dgjax-job/created-for 2>/dev/null)" = {job} || exit 3'
BUSY = 4
IS_IDLE = """if ! flock -n dgjax-job/lock true; then
  test "$(cat dgjax-job/command)" = {job} || exit 4
elif test -n "$(sudo -n lsof -t -w /dev/accel* /dev/vfio/[0-9]* 2>/dev/null)"; then
  exit 4  # a program that this launcher did not start has the chips open
fi
"""


class Slice:
    """Each action returns gcloud's exit status."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.job = shlex.quote(shlex.join(["../env/bin/dgjax", *args.job, "--distributed"]))
        self.ours = False  # whether `run` created the slice for this job
        self.unmarked = False
        self.unused = False  # whether this process created it, and has not tried to start a job there

    def _command(self, verb: str, *words: str) -> list[str]:
        project = [f"--project={self.args.project}"] if self.args.project else []
        command = ["gcloud", "compute", "tpus", "tpu-vm", verb, *words, f"--zone={self.args.zone}", *project]
        if self.args.dry_run:
            print(shlex.join(command))
        return command

    def _gcloud(self, verb: str, *words: str) -> int:
        command = self._command(verb, *words)
        return 0 if self.args.dry_run else subprocess.call(command)

    def _on_all_workers(self, script: str) -> int:
        return self._gcloud("ssh", self.args.name, "--worker=all", *SSH_FLAGS, f"--command={script}")

    def state(self) -> str:
        """By `list`, because `describe` fails alike for a missing slice and for a dropped connection."""
        command = self._command("list", "--format=json")
        if self.args.dry_run:
            return "ABSENT"
        listed = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if listed.returncode:
            return "UNREACHABLE"
        nodes = {node["name"].split("/")[-1]: node for node in json.loads(listed.stdout)}
        node = nodes.get(self.args.name, {"state": "ABSENT"})
        if node.get("state") == "READY" and node.get("health") == "UNHEALTHY_MAINTENANCE":
            return "under maintenance"
        return node.get("state") or "UNKNOWN"

    def create(self) -> int:
        kind = self.args.accelerator_type
        runtime = self.args.runtime or RUNTIMES.get(kind.split("-")[0], OLDER_RUNTIME)
        flags = [f"--accelerator-type={kind}", f"--version={runtime}"]
        if self.args.spot:
            flags.append("--spot")
        return self._gcloud("create", self.args.name, *flags, *self.args.create_flag)

    def install(self) -> int:
        """Ships this checkout as it is on disk, so edits and new files in configs/ go too."""
        with tempfile.TemporaryDirectory() as folder:
            archive = pathlib.Path(folder, "dgjax-source.tar.gz")
            with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
                for name in SHIPPED:
                    tar.add(ROOT / name, name, filter=lambda f: None if "__pycache__" in f.name else f)
            copied = self._gcloud("scp", str(archive), f"{self.args.name}:", "--worker=all")
        return copied or self._on_all_workers(INSTALL)

    def start(self) -> int:
        self.unused = False
        return self._on_all_workers(START.format(job=self.job))

    def logs(self) -> int:
        """Follows every worker until the job ends, and returns its status."""
        return self._on_all_workers(FOLLOW)

    def stop(self) -> int:
        return self._on_all_workers(STOP)

    def delete(self) -> int:
        return self._gcloud("delete", self.args.name, "--quiet")

    def run(self) -> int:
        try:
            status = self._supervise()
        except KeyboardInterrupt:
            if not (self.args.delete and self.unused):
                raise
            status = 130
        if not self.args.delete:
            say(f"{self.args.name} is not deleted. It is billed until you run `delete`.")
            return status
        state = "READY" if self.args.dry_run else self.state()
        if state == "ABSENT":
            return status
        reason = self._reason_to_keep(state)
        if reason:
            say(f"{self.args.name} is not deleted, as {reason}. It is billed until you run `delete`.")
            return status
        deleted = self.delete()
        return status or deleted

    def _reason_to_keep(self, state: str) -> str | None:
        if state == "READY":
            self._check_owner()
        if not self.ours:
            return "this command did not create it"
        if state in LOST:
            return None
        status = self._on_all_workers(IS_IDLE.format(job=self.job))
        if status == BUSY:
            return "another job is running there"
        return "it cannot be asked whether another job is running" if status and not self.unused else None

    def _check_owner(self) -> None:
        """Marks a slice that was just created, and reads any other's mark. No answer changes nothing."""
        if self.unmarked:
            self.unmarked = self._on_all_workers(MARK.format(job=self.job)) != 0
            return
        status = self._on_all_workers(IS_OURS.format(job=self.job))
        if status in (0, NOT_OURS):
            self.ours = status == 0

    def _supervise(self) -> int:
        crashes = 0
        for attempt in range(1, self.args.attempts + 1):
            label = f"Attempt {attempt} of {self.args.attempts}"
            state = self.state()
            if state in LOST and not self.ours:
                say(f"{self.args.name} is {state}, and may be someone else's. If it is yours, `delete` it.")
                return MISTAKE
            if not self._bring_up(state):
                say(f"{label} found no slice that is ready.")
                time.sleep(self.args.pause)
                continue
            self._check_owner()
            began = time.monotonic()
            status = self.install() or self.start() or self.logs()
            if status == 0:
                return 0
            if time.monotonic() - began >= STEADY_SECONDS:
                crashes = 0
            time.sleep(self.args.pause)  # a pre-empted slice is listed as READY for a little longer
            if (status in INTERRUPTED and not self.unused) or self.state() != "READY":
                say(f"{label} was interrupted.")
                continue
            crashes += 1
            if status == MISTAKE or crashes > self.args.retries:
                what = "Reaching the workers or installing" if self.unused else "The job"
                say(f"{what} failed with status {status} on a healthy slice, and is not tried again.")
                return status
            say(f"{label} failed with status {status}. Retry {crashes} of {self.args.retries} follows.")
        say("Giving up. Run the same command to continue from the last checkpoint.")
        return 1

    def _bring_up(self, state: str) -> bool:
        if state in LOST and self.delete() == 0:
            state = "ABSENT"
        if state == "ABSENT":
            self.ours = self.unmarked = self.unused = self.create() == 0
            return self.ours
        if state != "READY":
            say(f"{self.args.name} is {state}.")
        return state == "READY"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def agent_lacks_key() -> bool:
    """As gcloud asks before it reaches several hosts. Without OpenSSH's tools, it cannot be told."""
    try:
        key = subprocess.run(["ssh-keygen", "-lf", str(KEY)], capture_output=True, text=True)
        agent = subprocess.run(["ssh-add", "-l"], capture_output=True, text=True)
    except FileNotFoundError:
        return False
    return key.returncode != 0 or key.stdout.split()[1] not in agent.stdout


def has_several_hosts(accelerator_type: str) -> bool:
    size = accelerator_type.rpartition("-")[2]
    return not size.isdecimal() or int(size) > 8


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("action", choices=("run", "create", "install", "start", "logs", "stop", "delete"))
    add("name", help="the slice's name")
    add("--zone", required=True)
    add("--project", help="default: gcloud's own")
    add("--accelerator-type", help="such as v4-8 or v5litepod-16")
    add("--runtime", help="the TPU software version (default: chosen by the accelerator type)")
    add("--spot", action="store_true", help="cheaper, and may be pre-empted")
    add("--create-flag", action="append", default=[], metavar="FLAG", help="one more for gcloud's create")
    add(
        "--delete",
        action="store_true",
        help="when `run` ends, delete the slice if it created it and it is idle",
    )
    add("--attempts", type=int, default=100, help="at getting a slice and running on it (default: 100)")
    add("--retries", type=int, default=3, help="in a row, after crashes on a healthy slice (default: 3)")
    add("--pause", type=float, default=60, metavar="SECONDS", help="between attempts (default: 60)")
    add("--dry-run", action="store_true", help="print the gcloud commands and run none")
    cut = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:cut], argparse.Namespace(job=list(argv[cut + 1 :])))
    if args.action in ("run", "create") and not args.accelerator_type:
        parser.error(f"{args.action} needs --accelerator-type.")
    if args.attempts < 1 or args.retries < 0 or not args.pause >= 0:
        parser.error("--attempts must be at least 1, and --retries and --pause at least 0.")
    if args.action in ("run", "start") and not _workdir(args.job).startswith("gs://"):
        parser.error(
            "give dgjax's arguments after `--`, with --workdir=gs://BUCKET/FOLDER. "
            "Workers share no disk, and their disks go with the slice."
        )
    return args


def _workdir(job: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--workdir", default="")
    return parser.parse_known_args(job)[0].workdir


def main() -> int:
    args = parse(sys.argv[1:])
    creates = args.action in ("run", "create") and not args.dry_run
    if creates and has_several_hosts(args.accelerator_type) and agent_lacks_key():
        make_key = "" if KEY.exists() else f"ssh-keygen -t rsa -f {KEY} && "
        say(
            f"error: gcloud reaches several hosts only with its key in your SSH agent. Nothing was created. "
            f'Run: {make_key}ssh-add {KEY}\nIf no agent is running, first run: eval "$(ssh-agent)"'
        )
        return MISTAKE
    try:
        return getattr(Slice(args), args.action)()
    except FileNotFoundError as error:
        say(f"error: {error.filename} is missing. The launcher needs gcloud and a checkout of dgjax.")
        return 2
    except KeyboardInterrupt:
        say(f"Left {args.name} and its job as they are. It is billed until you run `delete`.")
        return 130


if __name__ == "__main__":
    sys.exit(main())
