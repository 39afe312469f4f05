"""Scores methods on each domain in turn, plain and adapted, and keeps each record. Run it again to resume."""

import argparse
import itertools
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import dgjax
from benchmarks import program
from benchmarks.sites import folds, tables
from dgjax.config import load_config
from dgjax.data import Data, Images, load_images
from dgjax.data.images import join
from dgjax.experiments import adapted, run
from dgjax.experiments.results import RESULTS
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.runtime import console, storage
from dgjax.site import adapting
from dgjax.training.keys.graph import stage_of
from dgjax.training.loop import Options

KEPT = (
    *("images", "accuracy", "balanced_accuracy", "guessing_accuracy", "calibration_error"),
    *("unfamiliar", "coverage", "answered_error"),
)
FOREIGN = 100  # images of each domain of the other data sets


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.sites", description=__doc__)
    parser.add_argument("data", nargs="+", type=pathlib.Path, help="folders of <domain>/<class>/<image>")
    parser.add_argument("--only", nargs="+", help="the names of those to train on (default: all)")
    parser.add_argument("--algorithms", nargs="+", default=["recipe", "zero_shot", "erm"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--workdir", default="runs")
    parser.add_argument("--records", type=pathlib.Path, default=tables.RECORDS)
    return parser.parse_args(argv)


def measure(algorithm: Any, data: Data, others: Sequence[Images], workdir: str) -> dict[str, Any]:
    assert data.target is not None
    stage = stage_of(algorithm, data, workdir)
    folder = storage.resolve(workdir) / RESULTS
    result = run.score_stage(stage, data, folder, Options(checkpoint_seconds=60))
    name = data.target.name
    model = dgjax.load(result["model"])
    found = {key: result.get(key) for key in ("chosen", "expected", "validation_accuracy", "hardware")}
    found["plain"] = _kept(result["targets"][name])
    if algorithm.name == "zero_shot":
        return found
    for shots in (0, 5):
        found[f"{shots} labels"] = _kept(adapted.score(stage, data, shots, folder, result)["targets"][name])
    for method in ("prototypes", "batch_norm") if model.stats.get("encoder") else ():
        new = adapting.adapted(model, data.target, method)
        found[method] = _kept(run.target_record(data.target, adapted.predict(new, data.target)))
    seen = _unfamiliar(model, join(data.sources.validation))
    foreign = {images.name: _unfamiliar(model, images) for images in others}
    return found | {"skewed_gain": np.mean([*_skewed(model, data)]), "seen": seen, "foreign": foreign}


def _kept(scored: dict[str, Any]) -> dict[str, Any]:
    return {key: scored[key] for key in KEPT if key in scored}


def _unfamiliar(model: Model, images: Images) -> float:
    assert model.reference
    return float(model.reference.unfamiliar(adapted.predict(model, images).distances).mean())


def _skewed(model: Model, data: Data) -> Iterator[float]:
    """The accuracy gained by `shift` on a skewed sample, with each class the commonest in turn."""
    assert data.target is not None
    for rows in folds.skewed(passes.labels_for(model, data.target), np.random.default_rng(data.seed)):
        sample = data.target.take(rows)
        new = adapting.adapted(model, sample, "shift")
        yield adapted.predict(new, sample).correct.mean() - adapted.predict(model, sample).correct.mean()


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    sets = {root: load_images(root) for root in args.data}
    samples = {
        root: join([each.take(np.argsort(each.digests)[:FOREIGN]) for each in domains]).named(root.name)
        for root, domains in sets.items()
    }
    for root in (root for root in sets if not args.only or root.name in args.only):
        others = [images for other, images in samples.items() if other != root]
        for seed, name, target in itertools.product(args.seeds, args.algorithms, sets[root]):
            path = args.records / root.name / name / f"{target.name}-{seed}.json"
            if not path.exists():
                given = {"seed": seed, "data.root": str(root), "data.target": target.name}
                config = load_config(f"configs/folder.py:cpu,algorithm={name}", given)
                found = measure(config.algorithm(), config.data(), others, args.workdir)
                storage.write_record(path, "sites", tables.VERSION, found | {"domains": len(sets[root])})
    print(console.table(tables.accuracies(tables.read(args.records))))


if __name__ == "__main__":
    program.start(main)
