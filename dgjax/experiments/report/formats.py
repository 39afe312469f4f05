"""A report as text, Markdown, LaTeX or CSV. Whatever a user named stays text in each."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from dgjax.experiments.report import published, summary
from dgjax.experiments.report.blocks import Best, Grid, Name, Section, proper
from dgjax.experiments.report.summary import Table
from dgjax.experiments.results import Setup
from dgjax.experiments.selection import group
from dgjax.runtime import console
from dgjax.runtime.words import markdown_table, markdown_text, one_line

LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # At the start of a row, these would be read as part of the line break before it.
    "[": "{[}",
    "*": "{*}",
}
WRAPPED = 24  # characters, beyond which a column of LaTeX breaks its lines
PAIRED = {"difference": "mean", **{name: name for name in ("low", "high", "against", "covers", "verdict")}}
SETUP = ("selection", "protocol", "backbone", "weights", "image_size", "resize", "data")
COLUMNS = (
    *("dataset", "algorithm", "target", "mean", "stderr", "seeds", "kind", "missing", "failed", *PAIRED),
    *("calibration_error", "seconds", *SETUP, "sources", "caveats", *summary.CLASS_SCORES),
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
        yield from [f"**{markdown_text(section.lead)}**"] if section.lead else []
        for grid in section.grids:
            yield markdown_text(grid.caption)
            yield from [markdown_table(grid.rows)] if grid.rows[1:] else []
            yield from map(markdown_text, grid.notes)

    return "\n\n".join(block for section in sections for block in blocks(section))


def latex(sections: Sequence[Section]) -> str:
    """A label holds its section's title, so it stays the same when runs are added."""
    tables, labels = [], Counter[str]()
    for section in sections:
        for grid in section.grids:
            label = "-".join(re.findall("[a-z0-9]+", f"{section.title} {grid.name}".lower()))
            labels[label] += 1
            lead = section.lead if grid is section.grids[0] else ""
            caption = " ".join(filter(None, [f"{section.title}.", lead, grid.caption, *grid.notes]))
            number = f"-{labels[label]}" if labels[label] > 1 else ""
            tables.append("\n".join(_latex_table(grid, caption, label + number)))
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *tables])


def _latex_table(grid: Grid, caption: str, label: str) -> Iterator[str]:
    yield from (r"\begin{table}[htbp]", r"\centering\footnotesize\setlength{\tabcolsep}{3pt}")
    yield rf"\caption{{{_latex_text(caption)}}}"
    yield rf"\label{{tab:{label}}}"
    if grid.rows[1:]:
        wraps = [max(map(len, column)) > WRAPPED for column in zip(*grid.rows, strict=True)]
        wraps[-1] = False  # there, a ragged cell would swallow the end of its row
        cells = (
            [r"\raggedright " * w + _latex_text(c) for c, w in zip(row, wraps, strict=True)]
            for row in grid.rows
        )
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        kinds = (r"p{0.26\linewidth}" if wrap else "r" if i else "l" for i, wrap in enumerate(wraps))
        yield rf"\begin{{tabular}}{{{''.join(kinds)}}}"
        yield from (r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}")
    yield r"\end{table}"


def _latex_text(words: str) -> str:
    escaped = "".join(LATEX.get(c, c) for c in one_line(proper(words) if isinstance(words, Name) else words))
    return rf"\textbf{{{escaped}}}" if isinstance(words, Best) else escaped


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
