"""Pairs each chosen run with its baseline: a post-hoc method's own base, or else the nearest ERM."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dgjax.experiments import records, results
from dgjax.experiments.report.blocks import traits, with_traits
from dgjax.scoring import paired
from dgjax.scoring.paired import Difference, Pair

Run = Any  # a row of the table of runs


class Comparison(NamedTuple):
    """One row of a report against its baseline."""

    against: str
    other_setup: bool  # whether that is the ERM of another table
    pairs: dict[tuple[str, int], Pair]  # by target and seed

    def difference(self, targets: Sequence[str]) -> Difference | None:
        """On the seeds that have a pair for all these targets."""
        seeds = sorted({seed for _, seed in self.pairs if all((t, seed) in self.pairs for t in targets)})
        pairs = [[self.pairs[target, seed] for seed in seeds] for target in targets]
        return paired.difference(pairs) if seeds else None


class Baselines:
    def __init__(self, runs: pd.DataFrame) -> None:
        erm = runs[runs.method == "erm"]
        bases = runs[runs.path.notna() & runs.stage.isin(runs.base_stage)]
        self.erm_rows = list(erm.drop_duplicates("row").sort_values("row").itertuples())
        self.erm = {(run.row, run.target, run.seed): run for run in erm[erm.chosen].itertuples()}
        self.bases = {(run.stage, run.target, run.setup.fingerprint): run for run in bases.itertuples()}
        self.predictions = functools.lru_cache(maxsize=64)(_predictions)

    def compare(self, row: pd.DataFrame) -> Comparison:
        """`row` has the runs of one row of a report."""
        first = next(row.itertuples())
        chosen = list(row[row.chosen].itertuples())
        pairs = {}
        if row.base_stage.notna().any() or row.base_accuracy.notna().any():
            for run in chosen:
                if base := self.bases.get((run.base_stage, run.target, run.setup.fingerprint)):
                    pairs[run.target, run.seed] = self._pair(run, base)
                elif pd.notna(run.base_accuracy):
                    pairs[run.target, run.seed] = Pair(run.accuracy - run.base_accuracy)
            return Comparison(f"its {first.method.partition(':')[2] or 'erm'}", False, pairs)
        nearest = self._nearest_erm(first)
        if nearest is None or first.method == "erm":
            return Comparison("erm", False, pairs)
        for run in chosen:
            if erm := self.erm.get((nearest.row, run.target, run.seed)):
                pairs[run.target, run.seed] = self._pair(run, erm)
        return Comparison(
            with_traits(nearest.name, nearest.setup, [first.setup]), nearest.setup != first.setup, pairs
        )

    def _nearest_erm(self, run: Run) -> Run | None:
        """Of those with the same sources and test images."""
        own = run.setup
        settings = {f"{name.rpartition('base.')[2]}={value}" for name, value in run.settings.items()}

        def likeness(erm: Run) -> tuple[int, ...]:
            shared_traits = traits(erm.setup).items() & traits(own).items()
            return erm.setup == own, len(shared_traits), len(settings.intersection(erm.variant.split(", ")))

        possible = (
            erm for erm in self.erm_rows if (erm.setup.split, erm.setup.sources) == (own.split, own.sources)
        )
        return max(possible, key=likeness, default=None)

    def _pair(self, run: Run, baseline: Run) -> Pair:
        """Image by image, on those that both scored, if their predictions were kept."""
        in_all = Pair(run.accuracy - baseline.accuracy)
        ours = self.predictions(run.path, run.target)
        theirs = self.predictions(baseline.path, run.target)
        if "group" not in ours or "group" not in theirs:
            return in_all
        here = there = np.arange(len(ours["correct"]))
        if run.test_images != baseline.test_images or len(here) != len(theirs["correct"]):
            _, here, there = np.intersect1d(ours.get("id", []), theirs.get("id", []), return_indices=True)
        if not len(here):
            return in_all
        return Pair.of(ours["correct"][here].astype(np.int8) - theirs["correct"][there], ours["group"][here])


def _predictions(path: Any, target: str) -> dict[str, np.ndarray]:
    """They are read when needed, since a large sweep's would not fit in memory together."""
    if path is not None:
        with results.unless_damaged(path.with_suffix(".parquet")):
            table: pa.Table = records.read_predictions(path, target)
            columns = {name: table[name].to_numpy() for name in table.column_names}
            return columns | {"correct": columns["label"] == columns["predicted"]}
    return {}
