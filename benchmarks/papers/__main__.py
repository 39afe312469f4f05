"""Runs a study on each target and seed, and keeps a record of each row as it ends. Run it again to resume."""

import argparse
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

import dgjax
from benchmarks import program
from benchmarks.papers import tables, variants
from benchmarks.papers.studies import STUDIES, Row, Study
from benchmarks.program import Record
from dgjax.config import load_config
from dgjax.data import Data, load_images
from dgjax.errors import refuse_unknown
from dgjax.experiments.run import run
from dgjax.model import Model
from dgjax.runtime import console, storage
from dgjax.training.loop import Options

KEPT = (
    *("validation_accuracy", "mean_mask", "mask_strength", "predictions_changed"),
    *("settings", "stage", "stage_seconds", "protocol", "data", "tables", "hardware"),
)
OPTIONS = Options(checkpoint_seconds=60)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("data", help="the folder of PACS, or of the data set in the study's name")
    parser.add_argument("--targets", nargs="+", help="default: every domain")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", help="default: all of the study's. Its first always runs")
    parser.add_argument("--workdir", default="runs")
    parser.add_argument("--records", type=pathlib.Path, default=tables.RECORDS)
    return parser.parse_args(argv)


def measure(study: Study, given: Mapping[str, Any], workdir: str, path: pathlib.Path) -> None:
    """All rows on one target and seed. `given` holds the config's overrides that say which."""
    rows = storage.read_record(path, "study", tables.VERSION)["rows"] if path.exists() else {}
    first = next(iter(study.rows))
    for name in [name for name in study.rows if name not in rows]:
        baseline, erm = _scored(*_load(study.config, study.rows[first], given), workdir)
        rows.setdefault(first, baseline)
        if name != first:
            algorithm, data = _load(study.config, study.rows[name], given)
            found = _rows(name, algorithm, data, erm, workdir, study.rows[name].has_variants)
            rows |= {each: program.paired(row, baseline, rows[first]) for each, row in found.items()}
        storage.write_record(path, "study", tables.VERSION, {"rows": rows})


def _rows(
    name: str, algorithm: Any, data: Data, erm: Model, workdir: str, has_variants: bool
) -> dict[str, Record]:
    row, model = _scored(algorithm, data, workdir)
    if algorithm.name == "lrdg":
        only = ("mapped", "source_distance", "target_distance")
        row |= dgjax.analyze(model, data, baseline=erm, only=only)["results"]
    return {name: row} | (_variants(algorithm, model, data, workdir) if has_variants else {})


def _load(config: str, row: Row, given: Mapping[str, Any]) -> tuple[Any, Data]:
    settings = {f"algorithm.{setting}": value for setting, value in row.settings.items()}
    loaded = load_config(f"configs/{config},{row.text}", {**given, **settings})
    algorithm = loaded.algorithm()
    return row.change(algorithm) if row.change else algorithm, loaded.data()


def _scored(algorithm: Any, data: Data, workdir: str) -> tuple[Record, Model]:
    result = run(algorithm, data, workdir, OPTIONS)
    return program.record_of(result, KEPT), dgjax.load(result["model"])


def _variants(dispel: Any, model: Model, data: Data, workdir: str) -> dict[str, Record]:
    assert data.target is not None
    probe = dgjax.fit(variants.generator_probe(dispel), data, workdir)
    sources = [(variants.predictions(model, probe, each), each.labels) for each in data.sources.validation]
    rows = {}
    for name, found in variants.predictions(model, probe, data.target).items():
        validation = np.mean([np.mean(theirs[name] == labels) for theirs, labels in sources])
        right = np.array(model.spec.classes)[found] == np.array(data.target.classes)[data.target.labels]
        rows[name] = program.outcome(right) | {"validation_accuracy": float(validation)}
    return rows


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    config, rows = STUDIES[args.study]
    refuse_unknown("row", args.rows or (), rows)
    study = Study(config, {name: rows[name] for name in [next(iter(rows)), *(args.rows or rows)]})
    targets = args.targets or [domain.name for domain in load_images(args.data)]
    for seed in args.seeds:
        for target in targets:
            given = {"seed": seed, "data.root": args.data, "data.target": target}
            measure(study, given, args.workdir, args.records / args.study / f"{target}-{seed}.json")
    print(console.table(tables.gains(tables.read(args.records / args.study))))


if __name__ == "__main__":
    program.start(main)
