"""Model selection: from all the runs of a table to one chosen run for each method, target and seed."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dgjax.experiments.results import Run

RULES = {
    "source": "source validation",
    "leave-one-out": "leave-one-domain-out cross-validation",
    "oracle": "an oracle that uses the target's labels",
}
Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Cell:
    """One method on one target."""

    runs: Sequence[Run]  # every candidate on every seed, finished or not
    chosen: dict[int, Run]  # by seed

    def having(self, status: str) -> list[Run]:
        return [run for run in self.runs if run.status == status]

    def candidates(self, seed: int) -> int:
        return sum(run.seed == seed for run in self.runs)

    def without_folds(self, rule: str) -> int:
        """Trained models that could not compete. DomainBed's checkpoints are not counted one by one."""
        unscored = (run for run in self.having("finished") if run.stage and run.scores[rule] is None)
        return sum(run not in self.chosen.values() for run in unscored)


def group(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def select(runs: Sequence[Run], rule: str) -> dict[str, dict[str, Cell]]:
    """Cells by row and then target, for runs of one setup. ERM's row comes first."""
    rows: dict[str, dict[str, Cell]] = defaultdict(dict)
    versions = {
        method: {run.code for run in each} for method, each in group(runs, lambda r: r.method).items()
    }

    def row_name(run: Run) -> str:
        code = f" (code {run.code[:8]})" if run.code and len(versions[run.method]) > 1 else ""
        return run.method + code + (f" [{', '.join(run.variant)}]" if run.variant else "")

    for (method, target), alike in group(runs, lambda run: (row_name(run), run.target)).items():
        for suffix, pool in _pools(alike).items():
            best = {seed: choose(each, rule) for seed, each in sorted(group(pool, lambda r: r.seed).items())}
            rows[method + suffix][target] = Cell(pool, {seed: run for seed, run in best.items() if run})
    return {name: rows[name] for name in sorted(rows, key=_order)}


def _order(name: str) -> tuple[bool, list[str | float]]:
    """Numbers in a name sort by their value."""
    parts = re.split(r"(?<==)(\d+\.?\d*(?:e[-+]\d+)?)", name)
    return name.split(" ")[0] != "erm", [float(part) if i % 2 else part for i, part in enumerate(parts)]


def varied_settings(runs: Sequence[Run]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [name for name in names if len({str(run.settings.get(name)) for run in runs}) > 1]


def as_ablation(runs: Sequence[Run]) -> Iterator[Run]:
    """Names each run by the settings that vary in its method, so that these get rows and do not compete.

    The draws of a random search stay with the settings that it started from.
    """
    for alike in group(runs, lambda run: (run.setup, run.method)).values():
        starts = {run.point: run for run in alike if run.point and not run.drawn}
        varied = varied_settings(list(starts.values()))
        for run in alike:
            own = starts[run.point].settings if run.point in starts else {}
            yield dataclasses.replace(run, variant=tuple(f"{n}={own.get(n, 'default')}" for n in varied))


def choose(candidates: Sequence[Run], rule: str) -> Run | None:
    """The first of the best. A lone trained model needs no score, since every rule would choose it."""
    if len(candidates) == 1 and candidates[0].stage and candidates[0].status == "finished":
        return candidates[0]
    scored = [run for run in candidates if run.scores.get(rule) is not None]
    return max(scored, key=lambda run: run.scores[rule] or 0.0, default=None)


def _pools(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Seeds may be averaged only if each chose among the same candidates.

    So settings that were tried on other seeds than the rest get a row of their own, named by how they differ.
    """
    replicates = group(runs, lambda run: run.replicate)
    seeds = {name: tuple(sorted({run.seed for run in each})) for name, each in replicates.items()}
    by_seeds = group(runs, lambda run: seeds[run.replicate])
    main, *others = sorted(
        by_seeds.values(), key=lambda pool: (-_finished_seeds(pool), seeds[pool[0].replicate])
    )
    pools = {"": main}
    for pool in others:
        name = _changes(pool, main[0])
        tried_on = f"seeds {', '.join(map(str, seeds[pool[0].replicate]))}"
        pools[f" [{name}; {tried_on}]" if f" [{name}]" in pools else f" [{name or tried_on}]"] = pool
    return pools


def _finished_seeds(runs: Sequence[Run]) -> int:
    return len({run.seed for run in runs if run.status == "finished"})


def _changes(pool: Sequence[Run], usual: Run) -> str:
    values = {
        name: {str(run.settings.get(name, "default")) for run in pool}
        for name in {**pool[0].settings, **usual.settings}
    }
    changed = [
        f"{name}={min(seen)}" if len(seen) == 1 else f"several {name}"
        for name, seen in values.items()
        if seen != {str(usual.settings.get(name, "default"))}
    ]
    return ", ".join(changed[:3] + (["..."] if len(changed) > 3 else []))
