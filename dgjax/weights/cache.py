"""Ported weights on the local disk. A folder appears whole, by a rename, or not at all."""

import pathlib
import tempfile
from typing import Any

import jax
import orbax.checkpoint as ocp

from dgjax.errors import WeightsError
from dgjax.runtime import storage
from dgjax.weights.sources import CACHE_VERSION


def _checkpointer() -> ocp.Checkpointer:
    """One that waits for no other process: each host has a cache of its own, in a state of its own."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"weights{me}"
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _leaves(weights: dict[str, Any]) -> dict[str, Any]:
    """A flat dict, which spares Orbax the empty `stats` of a network without batch norm."""
    leaves = jax.tree.leaves_with_path(weights)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def save(folder: pathlib.Path, weights: dict[str, Any], about: dict[str, Any]) -> None:
    """Only the first process of a job saves: elsewhere Orbax silently leaves NumPy arrays out."""
    if jax.process_index() != 0:
        return
    try:
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            partial = pathlib.Path(scratch, "weights")
            storage.write_record(partial / "weights.json", "weights", CACHE_VERSION, about)
            _checkpointer().save(partial / "arrays", args=ocp.args.PyTreeSave(_leaves(weights)))
            partial.rename(folder)
    except (OSError, ValueError) as error:
        if not folder.exists():  # Otherwise another process has just saved the same weights.
            raise storage.cannot_write(folder, error) from error


def about(folder: pathlib.Path) -> dict[str, Any]:
    return storage.read_record(folder / "weights.json", "weights", CACHE_VERSION)


def load(folder: pathlib.Path, shapes: dict[str, Any]) -> dict[str, Any]:
    try:
        stored = _checkpointer().restore(folder / "arrays")
        return jax.tree.unflatten(jax.tree.structure(shapes), [stored[name] for name in _leaves(shapes)])
    except Exception as error:  # Orbax reports a failed read as a bare Exception.
        raise WeightsError(
            f"The cached weights in {folder} are damaged. Delete that folder and run the command again."
        ) from error
