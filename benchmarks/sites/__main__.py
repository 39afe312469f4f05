"""Scores methods on each domain in turn, plain and adapted, and keeps each record. Run it again to resume."""

import argparse
import itertools
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import dgjax
from benchmarks import program
from benchmarks.sites import tables
from dgjax.config import load_config
from dgjax.data import Data, Images, load_images
from dgjax.data.images import join
from dgjax.experiments import adapted, run
from dgjax.experiments.results import RESULTS, class_scores
from dgjax.inference import passes
from dgjax.model import Model, linear
from dgjax.runtime import console, storage
from dgjax.site import adapting, methods
from dgjax.training.features import cached_reader
from dgjax.training.graph import stage_of
from dgjax.training.loop import Options

KEPT = ("images", "accuracy", "calibration_error", "unfamiliar", "coverage", "answered_error")
SKEW, SAMPLE = 20, 200  # the commonest class against the rarest, and the images drawn, with replacement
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
    stage, folder = stage_of(algorithm, data, workdir), storage.resolve(workdir) / RESULTS
    result = run.score_stage(stage, data, folder, Options(checkpoint_seconds=60))
    name, model = data.target.name, dgjax.load(result["model"])
    found = {key: result.get(key) for key in ("chosen", "expected", "validation_accuracy", "hardware")}
    found["plain"] = _kept(result["targets"][name])
    if algorithm.name == "zero_shot":
        return found
    for shots in (0, 5):
        found[f"{shots} labels"] = _kept(adapted.score(stage, data, shots, folder, result)["targets"][name])
    for method in ("prototypes", "batch_norm") if model.stats.get("encoder") else ():
        new = adapting.adapted(model, data.target, method)
        found[method] = _kept(run.scored(new, data.target, _verdict(new, data.target).logits))
    seen = _unfamiliar(model, join(data.sources.validation))
    foreign = {images.name: _unfamiliar(model, images) for images in others}
    return found | {"skewed_gain": np.mean([*_skewed(model, data)]), "seen": seen, "foreign": foreign}


def _kept(scored: dict[str, Any]) -> dict[str, Any]:
    return {key: scored[key] for key in KEPT if key in scored} | class_scores(scored)


def _verdict(model: Model, images: Images) -> passes.Verdict:
    return passes.gather(passes.verdict, model, images, cached_reader(model, model.spec.depths, [images]))


def _unfamiliar(model: Model, images: Images) -> float:
    assert model.reference
    return float(model.reference.unfamiliar(passes.judged(model, _verdict(model, images)).distances).mean())


def _skewed(model: Model, data: Data) -> Iterator[float]:
    """The accuracy gained by adapting to a skewed sample, with each class the commonest in turn."""
    assert data.target is not None and model.reference
    (logits, _, z), labels = _verdict(model, data.target), passes.labels_for(model, data.target)
    random, counts = np.random.default_rng(data.seed), np.bincount(labels)
    shares = random.permutation(np.geomspace(1, SKEW, len(counts)))
    for turn in range(len(counts)):
        chances = (np.roll(shares, turn) / counts)[labels]
        drawn = random.choice(len(labels), SAMPLE, p=chances / chances.sum())
        head = methods.shift(model.params["head"], model.reference.bank, z[drawn])
        after, before = (each.argmax(1) == labels for each in (linear.logits(head, z), logits))
        yield after[drawn].mean() - before[drawn].mean()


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
            if not (path := args.records / root.name / name / f"{target.name}-{seed}.json").exists():
                given = {"seed": seed, "data.root": str(root), "data.target": target.name}
                config = load_config(f"configs/folder.py:cpu,algorithm={name}", given)
                found = measure(config.algorithm(), config.data(), others, args.workdir)
                storage.write_record(path, "sites", tables.VERSION, found | {"domains": len(sets[root])})
    print(console.table(tables.accuracies(tables.read(args.records))))


if __name__ == "__main__":
    program.start(main)
