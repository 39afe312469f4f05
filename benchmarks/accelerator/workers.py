"""Fresh processes that can share one device."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import jax

from dgjax.cli import process
from dgjax.runtime.console import log, show_logs


def pool(size: int, level: str = "WARNING", **environment: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _start, (level, environment))


def _start(level: str, environment: dict[str, str]) -> None:
    os.environ.update({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment)
    if "JAX_PLATFORMS" in environment:  # JAX read that variable when it was imported
        jax.config.update("jax_platforms", environment["JAX_PLATFORMS"])
    show_logs()
    log.setLevel(level)
    process.set_up()
    process.keep_compilations()
