"""The rows of the table. Every module here lists its own in `ROWS`.

A module imports JAX and PyTorch only inside its set-up functions, so that each process loads just one.
"""

import importlib
import pkgutil

from benchmarks.measure import Row


def all_rows() -> dict[str, Row]:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    return {row.name: row for module in modules for row in module.ROWS}
