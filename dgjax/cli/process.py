"""Settings of the whole process, and how it ends. They are the command line's, never a library call's."""

import atexit
import functools
import gc
import logging
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from dgjax.errors import DgjaxError, StorageError
from dgjax.runtime import storage
from dgjax.runtime.console import log, printable

ROOM_FOR_COMPILATIONS = 2**30  # bytes


@functools.cache
def set_up() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Other hosts write to the bucket too.
    os.environ.setdefault("FSSPEC_GCS", '{"use_listings_cache": false}')
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")  # so `predict` is kept too
    gc.set_threshold(100_000)  # by default it searches a million new rows for cycles again and again
    atexit.register(gc.freeze)  # a last search for cycles takes half a second
    for library in ("absl", "httpx", "huggingface_hub", "matplotlib"):
        logging.getLogger(library).setLevel(logging.ERROR)
    _drop_repeated_tracebacks()


def exit_status(work: Callable[[], int | None]) -> int:
    """Runs `work`. A mistake that the user can fix, or an interrupt, ends it with a line and no traceback."""
    try:
        return work() or 0
    except DgjaxError as error:
        print("error:", printable(str(error), keep="\n"), file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted. Run the same command to continue.", file=sys.stderr)
        return 128 + getattr(interrupt, "number", 2)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _drop_repeated_tracebacks() -> None:
    """When a save or a restore fails, each of Orbax's threads prints a traceback too, some of them later."""
    logging.getLogger("absl").addFilter(lambda record: "run() raised an exception" not in str(record.msg))
    earlier = sys.unraisablehook

    def hook(failure: Any) -> None:
        if failure.object is not None or str(failure.exc_value) != "Event loop is closed":
            earlier(failure)

    sys.unraisablehook = hook


@functools.cache
def keep_compilations() -> None:
    """Turns on JAX's persistent compilation cache for a lone host, unless the user has chosen a folder.

    Among several hosts only the first writes to it, and would still wait for the others to compile.
    """
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # In JAX 0.12.1, an all-gather hangs when one host has loaded the program and another compiled it.
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.process_count() == 1 and jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", compilations_folder())
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has a cache


def compilations_folder() -> str | None:
    """None if it cannot be written, which costs time and changes no result.

    JAX never replaces an entry, so one that a full disk cut short would stay for good.
    """
    try:
        folder = storage.cache_dir("compiled")
        tempfile.TemporaryFile(dir=folder).close()
        _remove_empty_entries(folder)
        if shutil.disk_usage(folder).free >= ROOM_FOR_COMPILATIONS:
            return str(folder)
    except (StorageError, OSError):
        pass
    log.info("The cache is full or read-only, so each run compiles anew. Set DGJAX_CACHE to another folder.")
    return None


def _remove_empty_entries(folder: pathlib.Path) -> None:
    for entry in folder.glob("*-cache"):
        if not entry.stat().st_size:
            entry.unlink(missing_ok=True)
