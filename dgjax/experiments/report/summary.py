"""The numbers of a report, as group-bys over the table of runs."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
from etils import epath

from dgjax.errors import StorageError
from dgjax.experiments import results
from dgjax.experiments.report import domainbed
from dgjax.experiments.report.baselines import Baselines
from dgjax.experiments.report.selection import select
from dgjax.experiments.results import Setup
from dgjax.runtime import storage
from dgjax.scoring import metrics

AVERAGED = [*results.ON_THE_TARGET, "validation_accuracy", "seconds"]
UNFINISHED = ["failed", "missing", "stopped"]


class Report(NamedTuple):
    """Three tables, in each of which `row` numbers a method, or some settings of it, within one setup."""

    rule: str
    titles: dict[str, str]
    runs: pd.DataFrame
    cells: pd.DataFrame  # for each row and target, the mean over seeds
    rows: pd.DataFrame  # for each row, the mean over targets, if it has all that its setup has

    def by(self, column: str) -> Iterator["Report"]:
        """The part of the report for each `split`, `setup` or `row`."""
        for _, rows in self.rows.groupby(column, sort=False):
            runs = self.runs[self.runs.row.isin(rows.row)]
            yield self._replace(runs=runs, cells=self.cells[self.cells.row.isin(rows.row)], rows=rows)

    @property
    def setup(self) -> Setup:
        return self.rows.setup.iloc[0]

    @property
    def targets(self) -> list[str]:
        return sorted(set(self.cells.target))

    @property
    def chosen(self) -> pd.DataFrame:
        return self.runs[self.runs.chosen].sort_values(["row", "target", "seed"])

    def title(self, name: str) -> str:
        """As papers write a name: `dispel:coral [tau=1]` is CORAL + DISPEL [tau=1]."""

        def written(found: re.Match[str]) -> str:
            return " + ".join(self.titles.get(each, each) for each in reversed(found[0].split(":")))

        its, name = ("its ", name[4:]) if name.startswith("its ") else ("", name)
        return its + re.sub(r"^[^(\[]*[^(\[ ]", written, name)


def read_folder(path: storage.PathLike) -> pd.DataFrame:
    """The runs of a dgjax work folder or of a DomainBed sweep."""
    folder = storage.resolve(path)
    if not storage.exists(folder) or not folder.is_dir():
        raise StorageError(f"There is no folder {folder}. Give the --workdir that training used.")
    runs = pd.concat([results.read_runs(folder), domainbed.read_runs(folder)])
    if runs.empty:
        raise StorageError(
            f"{folder} holds no run that was scored on a target. Give the --workdir of a sweep or of a run "
            "with a data.target, or a DomainBed sweep folder, whose subfolders hold results.jsonl."
        )
    return runs


def summarise(runs: pd.DataFrame, rule: str, ablation: bool = False) -> Report:
    runs = select(runs, rule, ablation)
    cells = _cells(runs)
    baselines = Baselines(runs)
    targets_of = runs.groupby("setup").target.unique().map(sorted).to_dict()
    rows = []
    differences = []
    for (row, own), (_, own_cells) in zip(runs.groupby("row"), cells.groupby("row"), strict=True):
        about = own.iloc[0][["setup", "name", "method", "adapted"]].to_dict()
        targets = targets_of[about["setup"]]
        comparison = baselines.compare(own)
        differences += [comparison.difference([target]) for target in own_cells.target]
        about |= {"row": row, "split": about["setup"].split, "difference": comparison.difference(targets)}
        about |= {"against": comparison.against, "other_setup": comparison.other_setup}
        rows.append(about | _over_targets(own[own.chosen], own_cells, targets))
    cells["difference"] = pd.Series(differences, dtype=object)
    titles = {"erm": "ERM"} | {name: title for each in runs.titles for name, title in each.items()}
    report = Report(rule, titles, runs, cells, pd.DataFrame(rows, dtype=object))
    report.rows["title"] = report.rows.name.map(report.title)
    return report


def _cells(runs: pd.DataFrame) -> pd.DataFrame:
    cell = ["row", "target"]
    flagged = runs.assign(**{status: runs.status == status for status in UNFINISHED})
    cells = flagged.groupby(cell)[[*UNFINISHED, "without_folds"]].sum()
    chosen = runs[runs.chosen].groupby(cell)
    cells[AVERAGED] = chosen[AVERAGED].mean(skipna=False)
    cells["stderr"] = chosen.accuracy.sem()
    cells["seeds"] = chosen.size().reindex(cells.index, fill_value=0)
    cells["kept_out"] = chosen.kept_out.max().reindex(cells.index, fill_value=0)
    return cells.reset_index()


def _over_targets(chosen: pd.DataFrame, cells: pd.DataFrame, targets: Sequence[str]) -> dict[str, Any]:
    """The mean of the targets' means. It has a standard error only if they have the same seeds."""
    cells = cells.set_index("target").reindex(targets)
    figures = cells[AVERAGED].mean(skipna=False).to_dict()
    if cells.accuracy.isna().any():
        return figures | {"stderr": None, "seeds": 0, "worst_domain": None, "new_domain": None}
    by_seed = chosen.groupby("seed").accuracy
    same_seeds = (by_seed.size() == len(targets)).all()
    images = cells.effective_images.fillna(0).tolist()
    return figures | {
        "stderr": by_seed.mean().sem() if same_seeds else None,
        "seeds": int(cells.seeds.min()),
        "worst_domain": cells.accuracy.idxmin(),
        "new_domain": metrics.new_domain_interval(cells.accuracy.tolist(), images) if targets[1:] else None,
    }


def stage_folder(run: Any) -> epath.Path | None:
    """Found from where the result lies, so that a work folder can be moved."""
    return run.path.parent.parent / "stages" / run.stage if run.path and not run.adapted else None
