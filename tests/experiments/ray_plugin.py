"""A user's plugin for sweeps on Ray. It also notes each step, and makes workers die or stall on request."""

import os
import pathlib
import signal
import time

from dgjax import algorithms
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
    step = loop.progress.step
    if step == STEP and not (NOTES / "lost").exists() and os.environ.get("FATE"):
        (NOTES / "lost").write_text(loop.folder.name)
        if os.environ["FATE"] == "stall":
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)
    with (NOTES / "steps").open("a") as file:
        print(loop.folder.name, step, os.getpid(), file=file)
    return real(loop, rows)


Loop.advance = advance
