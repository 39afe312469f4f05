"""The records of `benchmarks.sites` as tables. Each figure is a mean over targets and seeds."""

import pathlib
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from dgjax.runtime import storage

VERSION = 1
RECORDS = pathlib.Path(__file__).parent.parent / "results" / "sites"
Records = Sequence[Mapping[str, Any]]
Runs = Mapping[str, Mapping[str, Records]]  # by data set and algorithm
ROWS = {
    "ERM, fine-tuned": ("erm", "plain"),
    "Zero-shot": ("zero_shot", "plain"),
    "The recipe": ("recipe", "plain"),
    "The recipe, adapted without labels (uses the target)": ("recipe", "0 labels"),
    "The recipe, with 5 labels a class (uses the target)": ("recipe", "5 labels"),
}
FINE_TUNED = {"None": "plain", "`shift`": "0 labels", "`prototypes`": "prototypes"}
FINE_TUNED |= {"`batch_norm`": "batch_norm", "5 labels a class": "5 labels"}


def read(folder: pathlib.Path) -> Runs:
    """A seed counts once it has every target."""
    runs: dict[str, dict[str, list[Any]]] = {}
    for method in sorted(folder.glob("*/*")):
        for seed in sorted({path.stem.rpartition("-")[2] for path in method.iterdir()}):
            found = [storage.read_record(path, "sites", VERSION) for path in method.glob(f"*-{seed}.json")]
            if len(found) == found[0]["domains"]:
                runs.setdefault(method.parent.name, {}).setdefault(method.name, []).extend(found)
    return runs


def mean(records: Records, part: str, name: str) -> float:
    return fmean(record[part][name] for record in records)


def _both(records: Records | None, part: str) -> str:
    if not records:
        return "not run"
    return " / ".join(f"{100 * mean(records, part, name):.1f}" for name in ("accuracy", "balanced_accuracy"))


def accuracies(runs: Runs) -> list[list[str]]:
    firsts = [next(iter(own.values())) for own in runs.values()]
    guessing = (f"{100 * mean(records, 'plain', 'guessing_accuracy'):.1f}" for records in firsts)
    rows = [
        [title, *(_both(own.get(name), part) for own in runs.values())]
        for title, (name, part) in ROWS.items()
    ]
    return [["Accuracy / balanced, %", *runs], ["The commonest class", *guessing], *rows]


def fine_tuned(runs: Runs) -> list[list[str]]:
    erm = {name: own["erm"] for name, own in runs.items() if "erm" in own}
    rows = [[title, *(_both(own, part) for own in erm.values())] for title, part in FINE_TUNED.items()]
    return [["Adaptation", *erm], *rows]


def doubts(runs: Runs) -> list[list[str]]:
    def within(record: Mapping[str, Any]) -> bool:
        return record["expected"]["low"] <= record["plain"]["accuracy"] <= record["expected"]["high"]

    def error(own: Records) -> str:
        answered = [(each["plain"]["coverage"], each["plain"]["answered_error"] or 0) for each in own]
        total = sum(share for share, _ in answered)
        return f"{100 * sum(share * wrong for share, wrong in answered) / total:.1f}" if total else "-"

    def percent(part: str, name: str) -> Callable[[Records], str]:
        return lambda own: f"{100 * mean(own, part, name):.1f}"

    rows: dict[str, Callable[[Records], str]] = {
        "Expected accuracy, %": percent("expected", "accuracy"),
        "Accuracy reached, %": percent("plain", "accuracy"),
        "Runs inside their range": lambda own: f"{sum(map(within, own))} of {len(own)}",
        "Runs that warned of guessing": lambda own: (
            f"{sum(not r['expected']['beats_guessing'] for r in own)}"
        ),
        "Calibration error, %": percent("plain", "calibration_error"),
        "Answered at a `max_error` of 5%, %": percent("plain", "coverage"),
        "Of those, wrong, %": error,
        "Unfamiliar: validation images, %": lambda own: f"{100 * fmean(r['seen'] for r in own):.1f}",
        "Unfamiliar: the unseen domain, %": percent("plain", "unfamiliar"),
        "Unfamiliar: the hardest other set, %": lambda own: (
            f"{100 * min(mean(own, 'foreign', n) for n in own[0]['foreign']):.1f}"
        ),
        "Points gained by adapting to skewed classes": lambda own: (
            f"{100 * fmean(r['skewed_gain'] for r in own):+.1f}"
        ),
    }
    recipes = {name: own["recipe"] for name, own in runs.items() if "recipe" in own}
    return [
        ["The recipe", *recipes],
        *([title, *map(cell, recipes.values())] for title, cell in rows.items()),
    ]
