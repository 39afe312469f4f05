"""The TPU launcher against a stand-in gcloud, whose two workers really run its shell scripts."""

import json
import runpy
import shlex
import subprocess
import sys
import time
from unittest import mock

import pytest

from tests.support import ROOT

AWKWARD = ["--config.data.root=gs://b/my photos", 'it\'s "quoted"', "$(mkdir x) `mkdir y`; *\n{job}  \\"]
JOB = ["--workdir=gs://b/runs", *AWKWARD]
RUN = ["run", "--accelerator-type=v5litepod-16", "--pause=0", "--attempts=3"]


class Cloud:
    def __init__(self, folder, programs):
        self.folder, self.programs = folder, programs
        programs(
            "gcloud", f'exec {shlex.join([sys.executable, "-S", f"{ROOT}/tests/launch/gcloud.py"])} "$@"'
        )
        installs = 'test -e source/pyproject.toml && mkdir -p env/bin && cp "$PATH/job" env/bin/dgjax'
        programs("python3", f'if [[ "$*" == *"source[tpu,ray]" ]]; then {installs}; fi')
        self.job_does("echo trained")
        self.checkout = folder / "checkout"  # of empty files, which are quick to ship
        for name in (
            "pyproject.toml",
            "README.md",
            "LICENSE",
            "dgjax/main.py",
            "configs/demo.py",
            "launch/tpu.py",
        ):
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
            (self.checkout / name).write_text((ROOT / name).read_text() if name == "launch/tpu.py" else "")

    def job_does(self, script):
        record = 'printf "%s\\0" "$@" >../arguments; echo >>"$CLOUD/starts"'
        self.programs("job", f"{record}\ntest -e configs/demo.py || exit 9\n{script}")

    def launch(self, action, *flags, job=()):
        command = [
            sys.executable,
            "-S",
            self.checkout / "launch/tpu.py",
            action,
            "toy",
            "--zone=z",
            *flags,
            "--",
            *job,
        ]
        environment = {"PATH": str(self.programs.folder), "CLOUD": str(self.folder)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    def calls(self, *verbs):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if call[0] in verbs]

    def starts(self):
        return (self.folder / "starts").read_text().count("\n")


@pytest.fixture
def cloud(tmp_path, programs):
    return Cloud(tmp_path, programs)


def test_every_worker_gets_the_arguments_unchanged(cloud):
    done = cloud.launch(*RUN, "--project=p", "--create-flag=--service-account=a b", job=JOB)
    assert (done.returncode, done.stdout) == (0, "trained\n" * 2), done.stderr
    for worker in "01":
        arguments = (cloud.folder / "slice" / worker / "dgjax-job/arguments").read_text()
        assert arguments.split("\0")[:-1] == [*JOB, "--distributed"]
    flags = ["--accelerator-type=v5litepod-16", "--version=v2-alpha-tpuv5-lite", "--service-account=a b"]
    assert cloud.calls("create", "delete") == [["create", "toy", *flags, "--zone=z", "--project=p"]]
    assert "billed" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("status", [143, 134], ids=["saved", "lost its peers"])
def test_a_pre_empted_slice_is_made_again_once_there_is_capacity(cloud, status):
    cloud.job_does(f"""[[ $(cat "$CLOUD/calls") == *'["delete"'* ]] && exit 0
        until cat "$CLOUD"/slice/{{0,1}}/dgjax-job/arguments &>/dev/null; do sleep 0.05; done
        : >"$CLOUD/no-capacity"; echo PREEMPTED >"$CLOUD/state"; exit {status}""")
    done = cloud.launch(*RUN, "--spot", "--delete", job=JOB)
    assert done.returncode == 0, done.stderr
    calls = cloud.calls("create", "delete")
    assert [call[0] for call in calls] == ["create", "delete", "create", "create", "delete"]
    assert all("--spot" in call for call in cloud.calls("create"))
    assert cloud.starts() == 4


def test_a_failing_job_is_not_repeated(cloud):
    cloud.job_does("echo error: no such domain >&2; exit 2")
    done = cloud.launch(*RUN, "--delete", job=JOB)
    assert (done.returncode, cloud.starts()) == (2, 2)
    assert "no such domain" in done.stdout
    assert not (cloud.folder / "slice").exists()


@pytest.mark.full
@pytest.mark.parametrize(("dead", "ending"), [(0, "kill -KILL $$"), (1, "kill -KILL $$"), (0, "exit 1")])
def test_the_job_goes_on_after_one_host_dies(cloud, dead, ending):
    cloud.job_does(f"""test -e ../crashed && exit 0
        : >../crashed; [[ $PWD == */slice/{dead}/* ]] && {ending}; exit 134""")
    done = cloud.launch(*RUN, "--delete", job=JOB)
    assert (done.returncode, cloud.starts()) == (0, 4), done.stderr
    assert [call[0] for call in cloud.calls("create", "delete")] == ["create", "delete"]


@pytest.mark.full
def test_a_job_that_always_crashes_is_given_up(cloud):
    cloud.job_does("exit 134")
    done = cloud.launch(*RUN, "--retries=1", job=JOB)
    assert (done.returncode, cloud.starts()) == (134, 4)


def test_crashes_that_are_hours_apart_do_not_add_up():
    launcher = runpy.run_path(str(ROOT / "launch/tpu.py"))
    tpu = launcher["Slice"](launcher["parse"]([*RUN, "toy", "--zone=z", "--retries=1", "--", *JOB]))
    tpu.state, tpu.install, tpu.start = lambda: "READY", lambda: 0, lambda: 0
    tpu._gcloud = lambda *words: 0
    tpu.logs = mock.Mock(side_effect=[134, 134, 0])
    with mock.patch.object(time, "monotonic", side_effect=range(0, 36000, 3600)):
        assert tpu.run() == 0


@pytest.mark.full
def test_maintenance_is_waited_out_and_is_not_a_crash(cloud):
    cloud.job_does("""test -e ../crashed && exit 0
        : >../crashed; printf .. >"$CLOUD/maintenance"; exit 134""")
    done = cloud.launch(*RUN, "--retries=0", job=JOB)
    assert done.returncode == 0, done.stderr
    verbs = [call[0] for call in cloud.calls("list", "create", "scp", "delete")]
    assert verbs == ["list", "create", "scp", "list", "list", "list", "scp"]
    assert "toy is under maintenance" in done.stderr


def test_a_failed_look_up_is_not_taken_for_a_missing_slice(cloud):
    (cloud.folder / "offline").touch()
    done = cloud.launch(*RUN, "--attempts=1", job=JOB)
    assert done.returncode == 1
    assert cloud.calls("create", "delete") == []


@pytest.mark.full
def test_a_running_job_is_joined_and_never_doubled(cloud):
    cloud.job_does("trap 'echo saved; exit 143' TERM; echo ready; for _ in {1..600}; do sleep 0.1; done")
    for action in ("create", "install", "start", "install", "start"):
        assert cloud.launch(action, "--accelerator-type=v4-16", job=JOB).returncode == 0
    other = cloud.launch("start", job=["--workdir", "gs://b/other"])
    assert other.returncode == 2
    assert "Another job is running" in other.stderr
    for _ in range(600):
        if all(log.read_text() for log in cloud.folder.glob("slice/*/dgjax-job/log")):
            break
        time.sleep(0.05)
    assert cloud.launch("stop").returncode == 0
    logs = cloud.launch("logs")
    assert (logs.returncode, logs.stdout.count("saved"), cloud.starts()) == (143, 2, 2)


def test_a_slice_that_was_there_already_is_used_and_kept(cloud):
    cloud.launch("create", "--accelerator-type=v4-16")
    done = cloud.launch(*RUN, "--delete", job=JOB)
    assert (done.returncode, cloud.starts(), cloud.calls("delete")) == (0, 2, [])
    assert "did not create it" in done.stderr
    (cloud.folder / "state").write_text("PREEMPTED")
    assert cloud.launch(*RUN, "--delete", job=JOB).returncode == 2
    assert cloud.calls("delete") == []


@pytest.mark.full
def test_the_command_that_created_a_slice_deletes_it_later_but_not_under_another_job(cloud):
    cloud.launch(*RUN, job=JOB)
    other = ["--workdir=gs://b/other"]
    assert "did not create it" in cloud.launch(*RUN, "--delete", job=other).stderr
    cloud.job_does("for _ in {1..600}; do sleep 0.1; done")
    cloud.launch("install")
    cloud.launch("start", job=other)
    refused = cloud.launch(*RUN, "--delete", job=JOB)
    cloud.launch("stop")
    assert refused.returncode == 2 and "as another job is running" in refused.stderr
    assert cloud.calls("delete") == []
    cloud.job_does("echo trained")
    assert cloud.launch(*RUN, "--delete", job=JOB).returncode == 0
    assert not (cloud.folder / "slice").exists()


@pytest.mark.full
def test_a_slice_whose_chips_another_program_has_open_is_kept(cloud):
    cloud.programs("sudo", "echo 4321")  # as lsof names a process
    assert "as another job is running" in cloud.launch(*RUN, "--delete", job=JOB).stderr
    assert cloud.calls("delete") == []


def test_a_new_slice_that_ssh_never_reaches_is_soon_deleted(cloud):
    (cloud.folder / "no-ssh").touch()
    done = cloud.launch(*RUN, "--attempts=100", "--retries=1", "--delete", job=JOB)
    assert done.returncode == 255 and "Reaching the workers" in done.stderr
    assert [call[0] for call in cloud.calls("create", "scp", "delete")] == ["create", "scp", "scp", "delete"]


def test_an_older_slice_that_ssh_never_reaches_is_kept(cloud):
    cloud.launch("create", "--accelerator-type=v4-16")
    (cloud.folder / "no-ssh").touch()
    assert "is not deleted" in cloud.launch(*RUN, "--delete", job=JOB).stderr
    assert cloud.calls("delete") == []


@pytest.mark.parametrize(
    ("kind", "agent", "refused"),
    [
        ("v4-16", "echo 256 SHA256:other", True),
        ("v6e-16", "exit 2", True),
        ("v4-16", "echo 256 SHA256:other; echo 3072 SHA256:own", False),
        ("v5litepod-8", "exit 2", False),
    ],
)
def test_several_hosts_need_gclouds_key_in_the_agent_before_anything_is_created(cloud, kind, agent, refused):
    cloud.programs("ssh-keygen", "echo 3072 SHA256:own user@host")
    cloud.programs("ssh-add", agent)
    done = cloud.launch("create", f"--accelerator-type={kind}")
    assert ("ssh-add" in done.stderr, done.returncode) == (refused, 2 * refused)
    assert (cloud.folder / "calls").exists() != refused


def test_a_dry_run_prints_what_a_real_one_calls(cloud):
    printed = cloud.launch(*RUN, "--dry-run", job=JOB).stdout
    assert not (cloud.folder / "calls").exists()
    cloud.launch(*RUN, job=JOB)
    calls = cloud.calls("list", "create", "scp", "ssh")
    real = [word for call in calls for word in ("gcloud", "compute", "tpus", "tpu-vm", *call)]
    pairs = zip(shlex.split(printed), real, strict=True)
    assert all(a == b or (a.endswith(".tar.gz") and b.endswith(".tar.gz")) for a, b in pairs)


def test_a_work_folder_that_would_vanish_is_refused_before_anything_is_billed(cloud):
    done = cloud.launch(*RUN, job=["--workdir=runs"])
    assert done.returncode == 2
    assert "--workdir=gs://" in done.stderr
    assert not (cloud.folder / "calls").exists()
