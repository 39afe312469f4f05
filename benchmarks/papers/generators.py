"""Compares DISPEL's generators on held-out sources: a base learns two PACS domains, and meets the others.

python -m benchmarks.papers.generators PACS

For any target, three of the six pairs lie among its sources. So its generator can be chosen without it.
"""

import argparse
import itertools
from statistics import fmean
from typing import Any

from benchmarks import program
from benchmarks.papers.tables import RECORDS, TARGETS
from dgjax.config import load_config
from dgjax.config.presets import TRAINED_DISPEL, frozen_dispel
from dgjax.experiments.run import run
from dgjax.runtime import console, storage

RECORD = RECORDS.parent / "dispel_generators.json"
VERSION = 1
FROZEN = frozen_dispel() | dict(generator_blocks=None, batch_norm="train")
TRAINED = FROZEN | TRAINED_DISPEL | dict(freeze_generator=False)
LAST_BLOCK = TRAINED | dict(generator_blocks=1, batch_norm="frozen", steps=200, batch_size=64, eval_every=100)
WHOLE = TRAINED | dict(steps=150, batch_size=32, eval_every=150)
PAPERS_SGD = WHOLE | dict(optimizer="sgd", generator_rate=1.0, weight_decay=5e-4, schedule="steps")
GENERATORS = {"frozen": FROZEN, "last block": LAST_BLOCK, "whole": WHOLE, "whole, SGD": PAPERS_SGD}
CANDIDATES = {
    f"{name}, temperature {temperature}": settings | {"temperature": temperature}
    for name, settings in GENERATORS.items()
    for temperature in (1, 4)
}
PAIRS = [",".join(pair) for pair in itertools.combinations(TARGETS, 2)]


def read() -> dict[str, dict[str, dict[str, Any]]]:
    """Accuracies by candidate, by the pair that was held out, and by domain. Each has its own `base`."""
    return storage.read_record(RECORD, "study", VERSION)["rows"] if RECORD.exists() else {}


def measure(root: str, pair: str, name: str, workdir: str) -> dict[str, float]:
    text = "algorithm=erm" if name == "ERM" else "algorithm=dispel"
    settings: dict[str, Any] = {f"algorithm.{key}": value for key, value in CANDIDATES.get(name, {}).items()}
    config = load_config(
        f"configs/dispel_pacs.py:cpu,{text}", settings | {"data.root": root, "data.target": pair}
    )
    result = run(config.algorithm(), config.data(), workdir)
    accuracies = {domain: scores["accuracy"] for domain, scores in result["targets"].items()}
    about = {} if name == "ERM" else {"strength": result["mask_strength"]}
    return accuracies | {"validation": result["validation_accuracy"]} | about


def table() -> list[list[str]]:
    """Points over the base, on each held-out domain."""
    rows = read()
    found = [["Generator", *TARGETS, "Mean", "Source validation", "Pairs"]]
    for name in (name for name in CANDIDATES if name in rows):
        gains = [
            {on: 100 * (scores[on] - scores["base"][on]) for on in (*pair.split(","), "validation")}
            for pair, scores in rows[name].items()
        ]
        if len({on for each in gains for on in each}) <= len(TARGETS):
            continue  # a domain has not been held out yet
        *domains, validation = (
            fmean(each[on] for each in gains if on in each) for on in (*TARGETS, "validation")
        )
        found.append([name, *(f"{x:+.1f}" for x in (*domains, fmean(domains), validation)), str(len(gains))])
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.papers.generators", description=__doc__)
    parser.add_argument("data", help="the folder of PACS")
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=PAIRS, help="the domains to hold out")
    parser.add_argument("--rows", nargs="+", choices=CANDIDATES, default=[*CANDIDATES])
    parser.add_argument("--workdir", default="runs")
    args = parser.parse_args()
    for pair, name in itertools.product(args.pairs, args.rows):
        if pair not in read().get(name, {}):
            base, scores = (measure(args.data, pair, each, args.workdir) for each in ("ERM", name))
            rows = read()
            rows.setdefault(name, {})[pair] = scores | {"base": base}
            storage.write_record(RECORD, "study", VERSION, {"rows": rows})
    print(console.table(table()))


if __name__ == "__main__":
    program.start(main)
