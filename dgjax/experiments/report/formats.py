"""A report as text, Markdown, JSON or CSV. Whatever a user named stays text in each."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from dgjax.experiments.report import published
from dgjax.experiments.report.blocks import Section
from dgjax.experiments.report.selection import varied_settings
from dgjax.experiments.report.summary import UNFINISHED, Report, stage_folder
from dgjax.runtime import console
from dgjax.runtime.words import markdown_table, markdown_text, one_line

Entry = dict[str, Any]
CLASS_SCORES = ("balanced_accuracy", "guessing_accuracy")
PAIRED = ("low", "high", "against", "covers", "verdict")
SETUP = ("protocol", "backbone", "weights", "image_size", "resize")
COLUMNS = (
    *("dataset", "algorithm", "target", "mean", "stderr", "seeds", "kind", "missing", "failed"),
    *("difference", *PAIRED, "calibration_error", "seconds", "selection", *SETUP, "data", "sources"),
    *("caveats", *CLASS_SCORES, "kept_out", "stopped", "title"),
)


def text(sections: Sequence[Section]) -> str:
    def blocks(section: Section) -> Iterator[str]:
        yield from filter(None, map(one_line, (section.title, section.lead)))
        for grid in section.grids:
            body = [console.table([[*map(one_line, row)] for row in grid.rows])] if grid.rows[1:] else []
            yield "\n".join([one_line(grid.caption), *body, *map(one_line, grid.notes)])

    return "\n\n\n".join("\n\n".join(blocks(section)) for section in sections)


def markdown(sections: Sequence[Section]) -> str:
    def blocks(section: Section) -> Iterator[str]:
        yield f"## {markdown_text(section.title)}"
        if section.lead:
            yield f"**{markdown_text(section.lead)}**"
        for grid in section.grids:
            yield markdown_text(grid.caption)
            if grid.rows[1:]:
                yield markdown_table(grid.rows)
            yield from map(markdown_text, grid.notes)

    return "\n\n".join(block for section in sections for block in blocks(section))


def as_json(report: Report) -> list[Entry]:
    """One entry for each method and target that was run or planned."""
    rows = {row.row: row for row in report.rows.itertuples()}
    entries = []
    for cell, (_, runs) in zip(
        report.cells.itertuples(), report.runs.groupby(["row", "target"]), strict=True
    ):
        row = rows[cell.row]
        entry = {
            "dataset": row.setup.dataset,
            "algorithm": row.name,
            "title": row.title,
            "target": cell.target,
        }
        entry |= _figures(cell, row.against) | _fields(
            cell, *UNFINISHED, "calibration_error", "seconds", "kept_out"
        )
        entry |= _fields(row.setup, *SETUP) | {"data": row.setup.fingerprint, "selection": report.rule}
        entry["sources"] = [name for name in row.setup.sources or row.setup.domains if name != cell.target]
        entry["caveats"] = sorted(set(runs.caveat) - {None})
        entry["over_targets"] = _figures(row, row.against) | _fields(row, "worst_domain", "new_domain")
        entries.append(entry | _choices(runs))
    return entries


def _fields(line: Any, *names: str) -> Entry:
    values = {name: getattr(line, name) for name in names}
    return {name: None if pd.isna(value) else value for name, value in values.items()}


def _figures(line: Any, against: str) -> Entry:
    figures = _fields(line, "accuracy", "stderr", "seeds", *CLASS_SCORES)
    gain = line.difference and line.difference._asdict() | {
        "against": against,
        "verdict": line.difference.verdict,
    }
    return {"mean": figures.pop("accuracy"), **figures, "difference": gain}


def _choices(runs: pd.DataFrame) -> Entry:
    """DomainBed's candidates are left out, since each of its checkpoints is one."""
    rivals = runs.seed.value_counts().to_dict()
    chosen = []
    for run in runs[runs.chosen].sort_values("seed").itertuples():
        folder = stage_folder(run)
        about = {"model": str(folder / "model"), "command": run.command} if folder else run.settings
        chosen.append(_fields(run, "seed", "accuracy") | {"candidates": rivals[run.seed]} | about)
    trained = runs[runs.stage.notna()]
    names = varied_settings(trained)
    candidates = [
        _fields(run, "seed", "draw", "status", "reason", "score", "accuracy", "chosen")
        | {"drawn": run.draw != 0, "settings": {name: run.settings.get(name) for name in names}}
        for run in trained.itertuples()
    ]
    return {"chosen": chosen, "candidates": candidates}


def as_csv(report: Report, with_published: bool = False) -> str:
    """One line for each cell, in fractions. `kind` tells cells from averages and from published figures."""
    lines = [line for part in report.by("setup") for line in _measured(part)]
    if with_published:
        for _, setups in report.rows.setup.groupby([setup.dataset for setup in report.rows.setup]):
            lines += published.lines(setups.tolist())
    out = io.StringIO()
    writer = csv.DictWriter(out, COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        {name: _csv_cell(value) for name, value in line.items() if name in COLUMNS} for line in lines
    )
    return out.getvalue().rstrip("\n")


def _measured(report: Report) -> Iterator[Entry]:
    def flat(figures: Entry) -> Entry:
        gain = figures["difference"] or {}
        return figures | {"difference": gain.get("mean")} | {name: gain.get(name) for name in PAIRED}

    entries = as_json(report)
    yield from (flat(entry) | {"kind": "measured"} for entry in entries)
    for entry in {entry["algorithm"]: entry for entry in entries if report.targets[1:]}.values():
        shared = {
            name: entry[name]
            for name in ("dataset", "algorithm", "title", "selection", *SETUP, "data", "caveats")
        }
        yield shared | flat(entry["over_targets"]) | {"kind": "average"}


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list):
        value = "; ".join(value)
    return console.csv_safe(one_line(value)) if isinstance(value, str) else value
