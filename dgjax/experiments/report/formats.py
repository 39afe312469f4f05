"""A report as text, Markdown or CSV. Whatever a user named stays text in each."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from dgjax.experiments.report import published, summary
from dgjax.experiments.report.blocks import Section
from dgjax.experiments.report.summary import Table
from dgjax.experiments.results import Setup
from dgjax.experiments.selection import group
from dgjax.runtime import console
from dgjax.runtime.words import markdown_table, markdown_text, one_line

PAIRED = {"difference": "mean", **{name: name for name in ("low", "high", "against", "covers", "verdict")}}
SETUP = ("selection", "protocol", "backbone", "weights", "image_size", "resize", "data")
COLUMNS = (
    *("dataset", "algorithm", "target", "mean", "stderr", "seeds", "kind", "missing", "failed", *PAIRED),
    *("calibration_error", "seconds", *SETUP, "sources", "caveats", *summary.CLASS_SCORES, "kept_out"),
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


def as_csv(tables: Sequence[Table], with_published: bool = False) -> str:
    """One line for each cell, in fractions. `kind` tells cells from averages and from published figures."""
    out = io.StringIO()
    writer = csv.DictWriter(out, COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    lines = [line for table in tables for line in _measured(table)]
    for setups in group((table.setup for table in tables if with_published), lambda s: s.dataset).values():
        lines += _published(setups[-1], sorted({each for s in setups for each in published.caveats(s)}))
    for line in lines:
        writer.writerow(
            {k: console.csv_safe(one_line(v)) if isinstance(v, str) else v for k, v in line.items()}
        )
    return out.getvalue().rstrip("\n")


def _measured(table: Table) -> Iterator[dict[str, Any]]:
    def paired(figures: dict[str, Any]) -> dict[str, Any]:
        return figures | {name: (figures["difference"] or {}).get(key) for name, key in PAIRED.items()}

    entries = summary.as_json([table])
    for entry in entries:
        yield paired(entry) | {"kind": "measured", **{k: "; ".join(entry[k]) for k in ("sources", "caveats")}}
    for entry in {entry["algorithm"]: entry for entry in entries if len(table.targets) > 1}.values():
        shared = {name: entry[name] for name in ("dataset", "algorithm", *SETUP)}
        yield (
            shared
            | paired(entry["over_targets"])
            | {"kind": "average", "caveats": "; ".join(entry["caveats"])}
        )


def _published(setup: Setup, caveats: Sequence[str]) -> Iterator[dict[str, Any]]:
    domains, figures = published.figures_for(setup)
    for each in figures:
        shared = {"dataset": setup.dataset, "algorithm": f"{each.method} (published)", "kind": "published"}
        shared |= {"backbone": each.backbone, "caveats": "; ".join([f"copied from {each.paper}", *caveats])}
        for target, percent in [*zip(domains, each.domains, strict=False), (None, each.average)]:
            yield shared | {"target": target, "mean": round(percent / 100, 6)}
