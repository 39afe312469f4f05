"""Picks, labels and adapts at each domain in turn, over many draws, and checks what `adapt` promised.

A head is fitted on frozen features of the other domains. Each draw is scored on the site's images that were
not labelled. Run it again to resume.
"""

import argparse
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks import program
from benchmarks.sites import folds
from dgjax.model import linear
from dgjax.model.linear import Head
from dgjax.model.reference import MAX_ERROR, Reference
from dgjax.runtime import console, storage
from dgjax.scoring.predictions import Predictions
from dgjax.site import measuring, picking

VERSION = 1
RECORDS = pathlib.Path(__file__).parent.parent / "results" / "site_labels"
BACKBONE = "dinov2_small_concat"
DRAWS = {"picked": 20, "random": 5}
SEED = 2
SAMPLES = 100  # for the sampling error, which needs no fit


def draw(head: Head, reference: Reference, domain: folds.Domain, rows: np.ndarray) -> dict[str, float]:
    site, groups = domain
    classes = [str(k) for k in range(len(head["bias"]))]
    outcome = measuring.fit_and_measure(
        head, reference.classes, folds.take(site, rows), groups[rows], classes
    )
    others = folds.take(site, np.setdiff1d(np.arange(len(groups)), rows))
    promised = measuring.estimate(outcome.after, others=len(others.labels))

    def table(head: Head) -> Predictions:
        return Predictions.of(classes, linear.logits(head, others.features), labels=others.labels.astype(str))

    after = table(outcome.head)
    answered = after.confidence >= outcome.thresholds.least_confidence(MAX_ERROR)
    found = {
        "before": table(head).correct.mean(),
        "after": after.correct.mean(),
        "low": promised["low"],
        "high": promised["high"],
        "coverage": answered.mean(),
        "answered_error": 1 - after.correct[answered].mean() if answered.any() else 0,
    }
    return {name: round(float(value), 4) for name, value in found.items()}


def measure(domains: Sequence[folds.Domain], held: int, draws: Mapping[str, int]) -> dict[str, Any]:
    classes = 1 + max(examples.labels.max() for examples, _ in domains)
    head, reference, _ = folds.trained([each for i, each in enumerate(domains) if i != held], classes)
    site = domains[held][0]
    right = linear.logits(head, site.features).argmax(1) == site.labels
    random = np.random.default_rng([SEED, held])
    samplers: dict[str, Callable[[], np.ndarray]] = {
        "picked": lambda: picking.spread_sample(site.features, picking.COUNT, random),
        "random": lambda: random.permutation(len(right))[: picking.COUNT],
    }
    record: dict[str, Any] = {"backbone": BACKBONE, "image_size": folds.IMAGE_SIZE, "images": len(right)}
    for name, sample in samplers.items():
        errors = [right[sample()].mean() - right.mean() for _ in range(SAMPLES)]
        record[f"{name}_error"] = float(np.sqrt(np.mean(np.square(errors))))
        found = [draw(head, reference, domains[held], sample()) for _ in range(draws[name])]
        record[name] = {column: [each[column] for each in found] for column in found[0]}
    return record


def _figures(records: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, float | np.floating]]:
    def column(name: str, sampler: str = "picked") -> np.ndarray:
        return np.concatenate([record[sampler][name] for record in records])

    after = column("after")
    yield "Accuracy before, %", column("before").mean()
    yield "Accuracy after, %", after.mean()
    yield "The same with random labels, %", column("after", "random").mean()
    yield "Draws whose interval held, %", np.mean((column("low") <= after) & (after <= column("high")))
    yield "Width of the interval, points", np.mean(column("high") - column("low"))
    yield (
        f"Draws that lost over {folds.HARM} points, %",
        np.mean(100 * (column("before") - after) > folds.HARM),
    )
    yield "Answered at a `max_error` of 5%, %", column("coverage").mean()
    yield "Draws with over 10% of those wrong, %", np.mean(column("answered_error") > 2 * MAX_ERROR)
    yield "Sampling error of picked labels, points", fmean(record["picked_error"] for record in records)
    yield "Sampling error of random labels, points", fmean(record["random_error"] for record in records)


def read(folder: pathlib.Path = RECORDS) -> dict[str, list[dict[str, Any]]]:
    return {
        each.name: [storage.read_record(file, "site_labels", VERSION) for file in sorted(each.glob("*.json"))]
        for each in sorted(folder.iterdir())
    }


def table(folder: pathlib.Path = RECORDS) -> list[list[str]]:
    sets = read(folder)
    sets["All"] = [record for records in sets.values() for record in records]
    columns = [dict(_figures(records)) for records in sets.values()]
    rows = [[title, *(f"{100 * column[title]:.1f}" for column in columns)] for title in columns[0]]
    return [[f"With {picking.COUNT} labels", *sets], *rows]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sites.labels", description=__doc__)
    parser.add_argument("data", nargs="+", type=pathlib.Path, help="folders of <domain>/<class>/<image>")
    parser.add_argument("--records", type=pathlib.Path, default=RECORDS)
    args = parser.parse_args(argv)
    for root in args.data:
        domains = folds.embed(root, BACKBONE)
        for held in range(len(domains)):
            path = args.records / root.name / f"{held}.json"
            if not path.exists():
                storage.write_record(path, "site_labels", VERSION, measure(domains, held, DRAWS))
    print(console.table(table(args.records)))


if __name__ == "__main__":
    program.start(main)
