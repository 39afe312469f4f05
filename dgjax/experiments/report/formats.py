"""A report as text, Markdown, LaTeX or CSV. Whatever a user named stays text in each."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from dgjax.experiments.report import published, summary
from dgjax.experiments.report.document import Grid, Section
from dgjax.experiments.report.summary import Table
from dgjax.experiments.results import Setup
from dgjax.experiments.selection import group
from dgjax.runtime import console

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
PAIRED = {"difference": "mean", **{name: name for name in ("low", "high", "against", "covers", "verdict")}}
SETUP = ("selection", "protocol", "backbone", "weights", "image_size", "resize", "data")
COLUMNS = (
    *("dataset", "algorithm", "target", "mean", "stderr", "seeds", "kind", "missing", "failed", *PAIRED),
    *("calibration_error", "seconds", *SETUP, "sources", "caveats"),
)


def one_line(text: str) -> str:
    """Line breaks and a terminal's control codes become spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def text(sections: Sequence[Section]) -> str:
    def block(grid: Grid) -> str:
        body = [console.table([[*map(one_line, row)] for row in grid.rows])] if len(grid.rows) > 1 else []
        return "\n".join([grid.caption, *body, *map(one_line, grid.notes)])

    return "\n\n\n".join("\n\n".join([one_line(each.title), *map(block, each.grids)]) for each in sections)


def markdown(sections: Sequence[Section]) -> str:
    def escape(words: str) -> str:
        return re.sub(r"[\\`*_\[\]|#~$]", r"\\\g<0>", one_line(words)).translate(
            {ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"}
        )

    def blocks(grid: Grid) -> Iterator[str]:
        yield escape(grid.caption)
        header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in grid.rows)
        if rows:
            yield "\n".join([header, "|:--" + "|--:" * (len(grid.rows[0]) - 1) + "|", *rows])
        yield from map(escape, grid.notes)

    parts = ([f"## {escape(s.title)}", *(b for grid in s.grids for b in blocks(grid))] for s in sections)
    return "\n\n".join("\n\n".join(part) for part in parts)


def latex(sections: Sequence[Section]) -> str:
    def escape(words: str) -> str:
        return "".join(LATEX.get(char, char) for char in one_line(words))

    def lines(title: str, grid: Grid) -> Iterator[str]:
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in grid.rows)
        yield from (r"\begin{table}[ht]", r"\centering\small")
        yield rf"\caption{{{escape(' '.join([f'{title}.', grid.caption, *grid.notes]))}}}"
        if rows:
            yield rf"\begin{{tabular}}{{l{'r' * (len(grid.rows[0]) - 1)}}}"
            yield from (r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}")
        yield r"\end{table}"

    tables = ("\n".join(lines(section.title, grid)) for section in sections for grid in section.grids)
    return "\n\n".join([r"% Needs \usepackage{booktabs}", *tables])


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
