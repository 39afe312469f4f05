"""What the long experiments share: a process set up as the dgjax command's, and their records."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from dgjax.cli import process
from dgjax.experiments import records
from dgjax.runtime import storage
from dgjax.runtime.huge_pages import restart_with_huge_pages

Record = dict[str, Any]


def start(main: Callable[[], None]) -> NoReturn:
    restart_with_huge_pages()
    process.set_up()
    process.keep_compilations()
    sys.exit(process.exit_status(main))


def paired(row: Record, baseline: Record, recorded: Record) -> Record:
    """A row, with the baseline that was trained beside it if that is not the recorded one.

    One seed trains another model on another processor, and a gain must be over the model that it builds on.
    """
    row = {key: value for key, value in row.items() if key not in ("ids", "groups")}  # the baseline has them
    return row if baseline["right"] == recorded["right"] else row | {"baseline": baseline}


def outcome(right: np.ndarray) -> Record:
    return {"accuracy": float(right.mean()), "right": "".join(map(str, right.astype(int)))}


def record_of(result: Mapping[str, Any], kept: Sequence[str]) -> Record:
    """What a study keeps of a result on one target: whether each image was right, and the `kept` fields."""
    table = records.read_predictions(storage.resolve(result["result"]), result["target"])
    record = outcome(table["label"].to_numpy() == table["predicted"].to_numpy())
    record["balanced_accuracy"] = result["targets"][result["target"]]["balanced_accuracy"]
    record["ids"] = " ".join(map(str, table["id"].to_pylist()))
    if not table["group"].equals(table["id"]):
        record["groups"] = " ".join(map(str, table["group"].to_pylist()))
    return record | {key: result[key] for key in kept if key in result}
