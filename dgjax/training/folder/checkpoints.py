"""A stage's two latest Orbax checkpoints. Each holds arrays by name, and the loop's progress as JSON."""

import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from jax import Array

from dgjax.errors import StorageError
from dgjax.runtime import devices, storage
from dgjax.runtime.console import log

VERSION = 1


@jax.jit
def _checksum(arrays: dict[str, Array]) -> Array:
    """A wrapping sum of every array's bits, which is the same however they are sharded."""
    words = (jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32) for array in arrays.values())
    return sum((word.sum() for word in words), jnp.uint32(0))


def _named(tree: Any) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def _cause(error: Exception) -> Exception:
    """TensorStore reports a full disk as a ValueError, with the system's error number deep in its text."""
    if isinstance(error, OSError):
        return error
    number = re.search(r"os_error_code='(\d+)'", str(error))
    return OSError(os.strerror(int(number[1])) if number else str(error).split(" [")[0])


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _shows_damage(error: Exception) -> bool:
    """Whether it complains of what was read. Any other error, known or not, may pass."""
    kinds = (storage.Damaged, FileNotFoundError, KeyError, json.JSONDecodeError, UnicodeDecodeError)
    codes = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE")  # TensorStore's
    return any(isinstance(each, kinds) or str(each).startswith(codes) for each in _chain(error))


def _read_through(path: epath.Path) -> None:
    if path.is_dir():
        for inner in path.iterdir():
            _read_through(inner)
    else:
        with path.open("rb") as file:
            while file.read(2**24):
                pass


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._damaged: list[int] = []

    @functools.cached_property
    def _manager(self) -> Any:
        import orbax.checkpoint as ocp  # slow, and a short stage never needs it

        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2),
            enable_async_checkpointing=False,  # the next step overwrites the donated state
            cleanup_tmp_directories=True,
        )
        return ocp.CheckpointManager(self.folder, options=options)

    def save(self, step: int, tree: Any, progress: dict[str, Any]) -> None:
        import orbax.checkpoint as ocp

        arrays = _named(tree)
        record = {"version": VERSION, "checksum": int(_checksum(arrays)), "progress": progress}
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), record=ocp.args.JsonSave(record))
        try:
            while self._damaged:  # Orbax saves nothing at or before its latest step
                self._manager.delete(self._damaged.pop())
            self._manager.save(step, args=items)
        except (OSError, ValueError) as error:
            raise storage.cannot_write(self.folder, _cause(error)) from error

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The latest sound checkpoint, on the devices of `like`, whichever devices saved it."""
        with storage.reading(self.folder):
            steps = self._manager.all_steps() if devices.on_any_host(self.folder.exists()) else ()
        for step in sorted(steps, reverse=True):
            if restored := self._unless_damaged(step, like):
                return restored
            log.warning("The checkpoint %s is damaged, so going back before it.", self.folder / str(step))
            self._damaged.append(step)
        return None

    def _unless_damaged(self, step: int, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """Damage has to show twice, with every file readable in between: a failed look-up can mimic it."""
        folder = self.folder / str(step)
        for _ in range(2):
            try:
                return self._restore(step, like)
            except Exception as error:  # of many kinds, from Orbax, TensorStore, JSON and a bucket's client
                log.debug("%r", error)
                if type(error) is StorageError:
                    raise
                if not _shows_damage(error):
                    raise StorageError(
                        f"Cannot restore {folder}: {_cause(error)}. Nothing was deleted. Run the command "
                        "again, or delete that folder to go back before it."
                    ) from error
            with storage.reading(folder):
                _read_through(folder)
        return None

    def _restore(self, step: int, like: Any) -> tuple[Any, dict[str, Any]]:
        import orbax.checkpoint as ocp

        record = self._manager.restore(step, args=ocp.args.Composite(record=ocp.args.JsonRestore())).record
        if record["version"] > VERSION:
            raise StorageError(
                f"{self.folder} has checkpoint format version {record['version']}, and this dgjax reads up "
                f"to version {VERSION}. Upgrade dgjax to continue it."
            )
        shapes = {
            k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for k, x in _named(like).items()
        }
        arrays = self._manager.restore(
            step, args=ocp.args.Composite(arrays=ocp.args.StandardRestore(shapes))
        ).arrays
        if int(_checksum(arrays)) != record["checksum"]:
            raise storage.Damaged("wrong checksum")
        tree = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in shapes])
        return tree, record["progress"]
