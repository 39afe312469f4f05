"""A user's plugin for sweeps on Ray. It also notes each step, and makes workers die or stall on request."""

import os
import pathlib
import signal
import sys
import time

from dgjax import algorithms
from dgjax.cli import process
from dgjax.training.loop import Loop

NOTES = pathlib.Path(os.environ["NOTES"])
STEP = 12  # at which a worker is lost


@algorithms.register
class Mine(algorithms.ERM):
    name = "mine"


@algorithms.register
class Fatal(algorithms.ERM):
    name = "fatal"

    def learner(self, task):
        os.kill(os.getpid(), signal.SIGKILL)


def advance(loop, rows, real=Loop.advance):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "", "a worker on a core must see no GPU"
    step = loop.progress.step
    if step == STEP and not (NOTES / "lost").exists() and os.environ.get("FATE"):
        (NOTES / "lost").write_text(loop.folder.name)
        if os.environ["FATE"] == "stall":
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)
    with (NOTES / "steps").open("a") as file:
        print(loop.folder.name, step, os.getpid(), file=file)
    return real(loop, rows)


def keep_compilations(real=process.keep_compilations):
    """The first worker after the lost one finds its chip busy."""
    if "default_worker" in sys.argv[0] and (NOTES / "lost").exists() and not (NOTES / "busy").exists():
        (NOTES / "busy").touch()
        raise RuntimeError("Unable to initialize backend 'tpu': Device or resource busy")
    real()


Loop.advance = advance
process.keep_compilations = keep_compilations
