"""The files in which a work folder keeps its results and its sweeps. Nothing here needs JAX.

results/    for each scored run, NAME.json with its scores and NAME.parquet with a row for each target image
folds/      the same for the runs of leave-one-domain-out cross-validation
sweeps/     what each sweep planned, so that a report can name the runs that never finished
halving/    the draws' scores on the sources, in each round of halving
failures/   why a planned run failed
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from etils import epath
from pyarrow import parquet

from dgjax.experiments import older
from dgjax.runtime import storage
from dgjax.scoring.predictions import Predictions, concatenate

RESULT_VERSION = 3
SWEEP_VERSION = 2
FAILURE_VERSION = 1
RESULTS = "results"
FOLDS = "folds"
SWEEPS = "sweeps"
FAILURES = "failures"
HALVING = "halving"
Result = dict[str, Any]


def write_result(path: epath.Path, result: Result, tables: Sequence[Predictions]) -> None:
    """The JSON file comes last and has the other's length, so a result is whole or absent."""
    content = _as_parquet(concatenate(tables)) if tables else b""
    if content:
        storage.write_bytes(path.with_suffix(".parquet"), content)
    storage.write_record(path, "result", RESULT_VERSION, result | {"parquet_bytes": len(content)})


def _as_parquet(table: Predictions) -> bytes:
    columns = {
        "id": table.ids,
        "domain": table.domains,
        "group": table.groups,
        "label": table.labels,
        "predicted": table.predicted,
        "logits": pa.FixedSizeListArray.from_arrays(table.logits.ravel(), len(table.classes)),
        "distance": table.distances,
        "mean_mask": table.mean_masks,
    }
    out = pa.BufferOutputStream()
    metadata = {"classes": json.dumps(table.classes)}
    parquet.write_table(pa.table(columns, metadata=metadata), out, write_page_checksum=True)
    return out.getvalue().to_pybytes()


def read_result(path: epath.Path) -> Result:
    result = storage.read_record(path, "result", RESULT_VERSION)
    return result if result["version"] == RESULT_VERSION else older.upgraded_result(result)


def sound_result(path: epath.Path) -> Result | None:
    """None if the result is absent, damaged or without its predictions."""
    try:
        result = read_result(path) if storage.exists(path) else None
    except (storage.Damaged, KeyError):
        return None
    if not result or not result.get("parquet_bytes"):
        return result
    table = path.with_suffix(".parquet")
    return result if storage.exists(table) and table.stat().length == result["parquet_bytes"] else None


def read_predictions(path: epath.Path, target: str) -> pa.Table:
    """The `id`, `group`, `label` and `predicted` class of each image that a result scored in a target."""
    result = storage.read_record(path, "result", RESULT_VERSION)
    if result["version"] < RESULT_VERSION:
        return older.predictions(result, target)
    file = path.with_suffix(".parquet")
    if not storage.exists(file):
        raise storage.Damaged(f"{file} is missing.")
    with storage.reading(file), file.open("rb") as stream:
        try:
            reader = parquet.ParquetFile(stream, page_checksum_verification=True)
            table = reader.read(["domain", "id", "group", "label", "predicted"])
        except (pa.ArrowInvalid, OSError) as error:
            raise storage.Damaged(f"{file} is damaged: {error}.") from error
    return table.filter(table["domain"].to_numpy() == target)


def read_plan(path: epath.Path) -> list[Result]:
    plan = storage.read_record(path, "sweep", SWEEP_VERSION)
    return plan["runs"] if plan["version"] == SWEEP_VERSION else [*map(older.upgraded_plan, plan["runs"])]


def failure_path(workdir: epath.Path, result: str) -> epath.Path:
    return workdir / FAILURES / result.replace("/", "-")


def failure_of(workdir: epath.Path, result: str) -> str | None:
    """Why a planned run failed, if it did."""
    record = storage.sound_record(failure_path(workdir, result), "failure", FAILURE_VERSION)
    return record.get("error") if record else None


def method_name(settings: Mapping[str, Any]) -> str:
    """`dispel:coral` for DISPEL on CORAL. ERM as a base is left out."""
    if "base" not in settings:
        return settings["name"]
    base = method_name(settings["base"]) if isinstance(settings["base"], dict) else "saved model"
    return settings["name"] if base == "erm" else f"{settings['name']}:{base}"


def search_name(settings: Mapping[str, Any]) -> str:
    """Names some settings, as a result's `contents` has them, and the random search that starts there."""
    return storage.digest(["search", settings])
