"""A sweep's stages as TensorBoard runs, in `tensorboard/METHOD/TARGET/seed_N…`.

TensorBoard names a run by its folder, and a stage's folder is a hash. So the events are copied: unlike a
link, a copy works in a bucket too.
"""

import contextlib
import re
import threading
from collections.abc import Iterator, Sequence

from etils import epath

from dgjax.experiments import records
from dgjax.experiments.sweep import Job, first_jobs
from dgjax.runtime import devices, storage
from dgjax.training.folder.curves import EVERY
from dgjax.training.keys.graph import Stage, describe

FOLDER = "tensorboard"


def run_name(stage: Stage, job: Job) -> str:
    """The start of the stage's key tells it from the runs of other sweeps in the same work folder."""
    method = records.method_name(describe(stage.algorithm))
    target = "+".join(images.name for images in job.data.targets)
    if job.kind == records.FOLDS:
        target = f"fold {target}"
    label = job.candidate.label if stage.key == job.stage.key else ""
    run = "-".join(filter(None, [f"seed_{job.data.seed}", _safe(label), stage.key[:6]]))
    return f"{_safe(method)}/{_safe(target)}/{run}"


def _safe(name: str) -> str:
    return re.sub(r"^\.|[^\w.=+-]+", "_", name)[:60]


@contextlib.contextmanager
def mirrored(stage: Stage, run: str, workdir: epath.Path) -> Iterator[None]:
    """Keeps a stage's run up to date while it trains."""
    done = threading.Event()

    def keep_copying() -> None:
        while not done.wait(EVERY):
            with contextlib.suppress(storage.StorageError):  # the copy at the sweep's end will say why
                _copy(stage, run, workdir)

    thread = threading.Thread(target=keep_copying, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    with contextlib.suppress(storage.StorageError):
        _copy(stage, run, workdir)


def copy_all(jobs: Sequence[Job], workdir: epath.Path) -> None:
    """Also of the stages that were finished before the sweep, and of bases that were scored late."""
    for stage, job in first_jobs(jobs).values():
        _copy(stage, run_name(stage, job), workdir)


def _copy(stage: Stage, run: str, workdir: epath.Path) -> None:
    if not devices.is_leader() or not storage.exists(stage.folder):
        return
    folder = workdir / FOLDER / run
    try:
        for file in stage.folder.glob("events.out.tfevents.*"):
            events = file.read_bytes()
            copy = folder / file.name
            if not copy.exists() or copy.stat().length != len(events):
                folder.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(events)  # in place, because TensorBoard keeps the file open
    except Exception as error:  # a bucket's client has errors of its own, beside OSError
        raise storage.cannot_write(folder, error) from error
