"""What LRDG's stages did, from a study's records."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from benchmarks.papers.tables import Runs, covered, names


def effects(runs: Runs) -> list[list[str]]:
    """Each row's means over the runs that it has. ERM's distances are the baseline's in LRDG's analysis."""
    table = [["", "Source validation, %", "A pixel moves by", "Between sources", "To the target", "Targets"]]
    for name in names(runs):
        targets, seeds = covered(runs, name)
        every = [runs[target][seed] for target in targets for seed in seeds]
        cells = ["", "", ""]
        if name == "ERM":
            analysed = [rows["LRDG"] for rows in every if "LRDG" in rows]
            cells[1:] = _distances(analysed, "baseline")
        elif name.startswith("LRDG"):
            analysed = [rows[name] for rows in every]
            moved = fmean(it["mean_change"] for row in analysed for it in row["mapped"]["domains"].values())
            cells = [f"{moved:.3f}", *_distances(analysed, "model")]
        validation = 100 * fmean(rows[name]["validation_accuracy"] for rows in every)
        table.append([name, f"{validation:.1f}", *cells, str(len(targets))])
    return table


def _distances(rows: list[Mapping[str, Any]], side: str) -> list[str]:
    between = fmean(pair[side]["pad"] for row in rows for pair in row["source_distance"]["pairs"])
    to_target = fmean(each[side]["pad"] for row in rows for each in row["target_distance"]["targets"])
    return [f"{between:.2f}", f"{to_target:.2f}"]


def stage_one(runs: Runs) -> list[list[str]]:
    """Each domain-specific classifier's validation accuracy on each source, over the runs that have both."""
    scores: dict[tuple[str, str], list[float]] = {}
    targets, seeds = covered(runs, "LRDG")
    for tables in (runs[target][seed]["LRDG"]["tables"] for target in targets for seed in seeds):
        (_, *sources), *rows = next(table for title, table in tables.items() if "accuracy" in title)
        for owner, *accuracies in rows:
            for source, accuracy in zip(sources, accuracies, strict=True):
                scores.setdefault((owner, source), []).append(accuracy)
    domains = sorted({owner for owner, _ in scores})
    table = [["Validation accuracy, %", *domains]]
    for owner in domains:
        found = (scores.get((owner, source)) for source in domains)
        table.append(
            [f"The classifier of {owner}", *(f"{100 * fmean(it):.0f}" if it else "-" for it in found)]
        )
    return table
