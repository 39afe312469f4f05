"""Model selection: which runs share a row of a report, and which is chosen for each target and seed."""

import re
from collections import defaultdict
from typing import NamedTuple

import pandas as pd


class Rule(NamedTuple):
    column: str  # that it maximises
    score: str  # the same, in words
    by: str


RULES = {
    "source": Rule("validation_accuracy", "source validation", "source validation"),
    "leave-one-out": Rule("folds_accuracy", "mean over folds", "leave-one-domain-out cross-validation"),
    "oracle": Rule("oracle_accuracy", "oracle's score", "an oracle that uses the target's labels"),
}


def select(runs: pd.DataFrame, rule: str, ablation: bool) -> pd.DataFrame:
    """Adds each run's row by `name` and number, its `score` under the rule, and whether it is `chosen`."""
    runs = runs.reset_index(drop=True)
    runs["variant"] = _variants(runs) if ablation else ""
    runs["name"] = runs.method + _versions(runs) + runs.variant.map(lambda text: text and f" [{text}]")
    runs["name"] += _other_settings(runs)
    rows = list(zip(runs.setup, runs.name, strict=True))
    numbers = {row: number for number, row in enumerate(sorted(set(rows), key=_order))}
    runs["row"] = [numbers[row] for row in rows]

    runs["score"] = runs[RULES[rule].column]
    rivals = ["row", "target", "seed"]
    first_best = runs[runs.score.notna()].groupby(rivals).score.idxmax()
    trained = runs.stage.notna() & (runs.status == "finished")
    alone = ~runs.duplicated(rivals, keep=False)  # and so needs no score
    runs["chosen"] = runs.index.isin(first_best) | (trained & alone)
    runs["without_folds"] = trained & runs.score.isna() & ~runs.chosen
    return runs


def _order(row: tuple[object, str]) -> tuple[object, bool, list[str | float]]:
    """ERM comes first, and numbers in a name sort by their value."""
    setup, name = row
    parts = re.split(r"(?<==)(\d+\.?\d*(?:e[-+]\d+)?)", name)
    return (
        setup,
        name.split(" ")[0] != "erm",
        [float(part) if i % 2 else part for i, part in enumerate(parts)],
    )


def varied_settings(runs: pd.DataFrame) -> list[str]:
    every = runs.settings.tolist()
    names = dict.fromkeys(name for settings in every for name in settings)
    return [name for name in names if len({str(settings.get(name)) for settings in every}) > 1]


def _versions(runs: pd.DataFrame) -> pd.Series:
    several = runs.groupby(["setup", "method"]).code.transform("nunique") > 1
    return runs.code.where(several, "").map(lambda code: code and f" (code {code[:8]})")


def _variants(runs: pd.DataFrame) -> pd.Series:
    """The settings that vary within each method. A search's draws take those that it started from."""
    variants = pd.Series("", runs.index, object)
    for _, own in runs[runs.stage.notna()].groupby(["setup", "method"]):
        starts = own[own.draw == 0].drop_duplicates("search").set_index("search")
        varied = varied_settings(starts)
        for search, alike in own.groupby("search"):
            settings = starts.settings.get(search, {})
            variants[alike.index] = ", ".join(f"{name}={settings.get(name, 'default')}" for name in varied)
    return variants


def _other_settings(runs: pd.DataFrame) -> pd.Series:
    """Seeds may be averaged only if each chose among the same candidates.

    So settings that were tried on other seeds than the rest get a row of their own, named by how they differ.
    """
    cell = ["setup", "name", "target"]
    candidate = runs.assign(drawn=runs.draw != 0).groupby([*cell, "search", "drawn"]).ngroup()
    seeds = defaultdict(set)
    for number, seed in zip(candidate, runs.seed, strict=True):
        seeds[number].add(seed)
    runs = runs.assign(seeds=[", ".join(map(str, sorted(seeds[number]))) for number in candidate])
    suffixes = pd.Series("", runs.index, object)
    for _, own in runs[runs.groupby(cell).seeds.transform("nunique") > 1].groupby(cell):
        pools = [pool for _, pool in own.groupby("seeds")]
        main, *others = sorted(pools, key=lambda pool: -pool.seed[pool.status == "finished"].nunique())
        for pool in others:
            changes = _changes(pool, main.settings.iloc[0])
            if not changes or f" [{changes}]" in set(suffixes[own.index]):
                changes = f"{changes}; seeds {pool.seeds.iloc[0]}".removeprefix("; ")
            suffixes[pool.index] = f" [{changes}]"
    return suffixes


def _changes(pool: pd.DataFrame, usual: dict[str, object]) -> str:
    changes = []
    for name in pool.settings.iloc[0] | usual:
        values = {str(settings.get(name, "default")) for settings in pool.settings}
        if len(values) > 1:
            changes.append(f"several {name}")
        elif values != {str(usual.get(name, "default"))}:
            changes.append(f"{name}={values.pop()}")
    return ", ".join(changes[:3] + (["..."] if len(changes) > 3 else []))
