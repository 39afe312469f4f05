"""Runs a study on each target and seed, and keeps a record of each row as it ends. Run it again to resume."""

import argparse
import dataclasses
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import dgjax
from benchmarks import program
from benchmarks.papers import tables, variants
from benchmarks.papers.studies import STUDIES, Study
from dgjax.config import Config, load_config
from dgjax.config.resolve import takes_base
from dgjax.data import Data
from dgjax.experiments.run import run
from dgjax.inference import passes
from dgjax.runtime import console, storage
from dgjax.training.loop import Options

KEPT = ("validation_accuracy", "settings", "stage", "stage_seconds", "protocol", "tables", "hardware")
OPTIONS = Options(checkpoint_seconds=60)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("data", help="the folder of PACS")
    parser.add_argument("--targets", nargs="+", default=tables.TARGETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", help="default: all of the study's. ERM always runs")
    parser.add_argument("--workdir", default="runs")
    parser.add_argument("--records", type=pathlib.Path, default=tables.RECORDS)
    return parser.parse_args(argv)


def measure(study: Study, given: Mapping[str, Any], workdir: str, path: pathlib.Path) -> None:
    """All rows on one target and seed. `given` holds the config's overrides that say which."""
    rows = storage.read_record(path, "study", tables.VERSION)["rows"] if path.exists() else {}
    configs = {name: _config(study, name, given) for name in study.rows}
    erm = configs["ERM"].algorithm()
    for name in [name for name in study.rows if name not in rows]:
        algorithm, data = configs[name].algorithm(), configs[name].data()
        if takes_base(algorithm.name):
            base = dict(_row("ERM", erm, data, workdir, erm))["ERM"]
            program.check_base(base["right"], rows["ERM"]["right"], path)
        rows |= dict(_row(name, algorithm, data, workdir, erm))
        storage.write_record(path, "study", tables.VERSION, {"rows": rows})


def _config(study: Study, name: str, given: Mapping[str, Any]) -> Config:
    text, own = study.rows[name]
    settings = {f"algorithm.{setting}": value for setting, value in own.items()}
    return load_config(f"configs/{study.config},{text}", {**given, **settings})


def _row(name: str, algorithm: Any, data: Data, workdir: str, erm: Any) -> Iterator[Any]:
    assert data.target is not None
    snapshots = f"{workdir}/snapshots/{storage.digest([repr(algorithm), data.sources.fingerprint])}"
    if name == "DISPEL":
        settings = {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}
        algorithm = variants.Remembering(**settings, folder=snapshots)
    result = run(algorithm, data, workdir, OPTIONS)
    result["settings"].pop("folder", None)
    (scored,), model = result["targets"].values(), dgjax.load(result["model"])
    labels, more = passes.labels_for(model, data.target), {}
    if algorithm.name == "lrdg":
        baseline = dgjax.load(run(erm, data, workdir, OPTIONS)["model"])  # trained again if `workdir` is new
        only = ("mapped", "source_distance", "target_distance")
        more = dgjax.analyze(model, data, baseline=baseline, only=only)["results"]
    facts = {key: result[key] for key in (*KEPT, "mean_mask", "predictions_changed") if key in result}
    yield name, _outcome(np.array(scored["predictions"].split(), int), labels) | facts | more
    for variant, found in variants.predictions(model, data, snapshots) if name == "DISPEL" else ():
        yield variant, _outcome(found, labels)


def _outcome(predictions: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    right = predictions == labels
    return {"accuracy": float(right.mean()), "right": "".join(map(str, right.astype(int)))}


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    config, rows = STUDIES[args.study]
    study = Study(config, {name: rows[name] for name in ["ERM", *(args.rows or rows)]})
    for seed in args.seeds:
        for target in args.targets:
            given = {"seed": seed, "data.root": args.data, "data.target": target}
            measure(study, given, args.workdir, args.records / args.study / f"{target}-{seed}.json")
    print(console.table(tables.accuracies(tables.read(args.records / args.study))))


if __name__ == "__main__":
    program.start(main)
