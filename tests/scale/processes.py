"""Real processes that start quickly: each is forked from one that has imported JAX but not started it."""

import contextlib
import functools
import io
import json
import multiprocessing
import os
import pathlib
import tempfile
import threading
import time

import jax
import numpy as np
from tqdm.auto import tqdm

from dgjax import load
from dgjax.main import main
from dgjax.model.saving import named_arrays

CONFIG = pathlib.Path(__file__).with_name("tiny.py")
PATIENCE = 600  # seconds, after which a test is taken to hang


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    modules = "cli.train experiments.run algorithms.coral algorithms.dispel algorithms.lrdg"
    slow = [*(f"dgjax.{name}" for name in modules.split()), "orbax.checkpoint", "tensorboardX", "pytest"]
    context.set_forkserver_preload(slow)
    return context


def _enter(folder, environment, devices, function, arguments):
    tqdm.set_lock(threading.RLock())  # its own would be a semaphore, which a killed process leaks
    os.environ.update(environment)
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_compilation_cache_dir", environment["COMPILED"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        (folder / "value").write_text(json.dumps(function(*arguments)))
    finally:
        jax.distributed.shutdown()  # a forked process runs no exit handlers


class Process:
    """Calls `function(*arguments)` on some virtual devices. It returns anything that JSON can hold."""

    def __init__(self, function, *arguments, devices=1, **environment):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = pathlib.Path(self._scratch.name)
        environment = {"COMPILED": os.environ["DGJAX_CACHE"] + "/compiled", **os.environ, **environment}
        self.process = _context().Process(
            target=_enter, args=(self.folder, environment, devices, function, arguments), daemon=True
        )
        self.process.start()

    @property
    def log(self):
        return (self.folder / "log").read_text() if (self.folder / "log").exists() else ""

    def until(self, condition):
        """Waits for `condition()`. False means that the process ended first."""
        deadline = time.monotonic() + PATIENCE
        while self.process.is_alive() and not condition():
            assert time.monotonic() < deadline, self.log
            time.sleep(0.01)
        return self.process.is_alive()

    def kill(self):
        self.process.kill()
        self.process.join()

    def result(self):
        self.process.join(PATIENCE)
        self.kill()
        assert self.process.exitcode == 0, self.log
        return json.loads((self.folder / "value").read_text())


def train(name, data, workdir, *flags):
    """Runs the command line here. Its JSON gains the exit `status`, and what it `said` on stderr."""
    argv = [f"--config={CONFIG}:{name}", f"--config.data.root={data}", f"--workdir={workdir}", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main([*argv, *flags])
    return json.loads(out.getvalue() or "{}") | {"status": status, "said": err.getvalue()}


@contextlib.contextmanager
def at_step(number, action):
    """Calls `action()` when the first stage to get there asks for the batch of its update `number`."""
    from dgjax.training.feeding.feed import Feed

    original, pending = Feed.batches, [action]

    def batches(self, start):
        for step, batch in enumerate(original(self, start), start + 1):
            if step == number and pending:
                pending.pop()()
            yield batch

    Feed.batches = batches
    try:
        yield
    finally:
        Feed.batches = original


def assert_same_run(first, second, tolerance=0.0):
    assert (first["status"], second["status"]) == (0, 0), first["said"] + second["said"]
    for key in ("stage", "selected_step", "accuracy", "validation_accuracy"):
        assert first[key] == second[key], key
    ours, theirs = (named_arrays(load(run["model"])) for run in (first, second))
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=tolerance, atol=tolerance, err_msg=name)
        assert tolerance or ours[name].tobytes() == theirs[name].tobytes(), name
