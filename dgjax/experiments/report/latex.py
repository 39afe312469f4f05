"""The table that a paper needs: methods by unseen domain, under their proper names.

A caption says what the figures are and what limits them. Advice belongs in the other formats.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from dgjax.algorithms import CLASSES
from dgjax.experiments.report import document, published, ranking
from dgjax.experiments.report.blocks import Best, Grid, Name, traits
from dgjax.experiments.report.summary import Table
from dgjax.experiments.results import Setup
from dgjax.experiments.selection import RULES
from dgjax.runtime.words import count, one_line

PROPER = CLASSES | {
    "probe": "Linear probe",
    "zero_shot": "Zero-shot",
    "global_mask": "Global mask",
    "refit": "Refitted head",
    "cdann": "C-DANN",
    "da_erm": "DA-ERM",
    "erm_plus_plus": "ERM++",
    "vrex": "V-REx",
    "epi_fcr": "Epi-FCR",
    "d_sam": "D-SAMs",
    "mdsdi": "mDSDI",
}
ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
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
WRAPPED = 24  # characters, beyond which a method's name breaks its line


def latex(tables: Sequence[Table], with_published: bool = False) -> str:
    """One table for each data set and protocol. A label stays the same when runs are added."""
    found = []
    for order in ranking.rankings(tables):
        setup = order.entrants[0].setup
        label = f"{setup.dataset} {setup.protocol}"
        found.append((label, _measured(order)))
        if with_published and published.figures_for(setup)[1]:
            caveats = sorted({caveat for each in order.entrants for caveat in published.caveats(each.setup)})
            found.append((f"{label} published", _published(setup, caveats)))
    parts = [r"% Needs \usepackage{booktabs}"]
    uses = Counter[str]()
    for words, grid in found:
        label = "-".join(re.findall("[a-z0-9]+", words.lower()))
        uses[label] += 1
        parts.append("\n".join(_table(grid, label if uses[label] == 1 else f"{label}-{uses[label]}")))
    return "\n\n".join(parts)


def _measured(order: ranking.Ranking) -> Grid:
    setups = [each.setup for each in order.entrants]
    most_seeds = max(estimate.seeds for each in order.entrants for estimate in each.row.accuracy.values())
    caption = f"Accuracy (%) on each unseen domain of {setups[0].dataset} ({_shared_traits(setups)}). "
    if most_seeds > 1:
        caption += f"Mean ± standard error over {most_seeds} seeds. "
    else:
        caption += f"From {count(most_seeds, 'seed')}. "
    caption += f"Selected by {RULES[order.rule]}."
    grid = ranking.by_target(order)
    notes = list(grid.notes)
    caveats = {(each.name, run.caveat) for each in order.entrants for run in each.row.chosen if run.caveat}
    notes += [f"{proper(name)} {caveat}." for name, caveat in sorted(caveats)]
    if any(setup.differs_from_published for setup in setups):
        notes.append("The data is not the published benchmark.")
    notes += document.kept_out_notes([each.row for each in order.entrants])
    return Grid(caption, grid.rows, notes)


def _published(setup: Setup, caveats: Sequence[str]) -> Grid:
    """With the papers' short names, to fit a page."""
    grid = document.published_grid(setup)
    rows = [["published method", *grid.rows[0][1:]]]
    for method, *figures, paper in grid.rows[1:]:
        rows.append([Name(method.removesuffix(" (published)")), *figures, paper.rpartition(", ")[2]])
    return Grid(grid.caption, rows, caveats)


def _shared_traits(setups: Sequence[Setup]) -> str:
    """The others are in the rows' names."""
    shared = [text for key, text in traits(setups[0]).items() if all(traits(s)[key] == text for s in setups)]
    return ", ".join(filter(None, [f"{setups[0].protocol} protocol", *shared]))


def proper(name: str) -> str:
    """As papers write it: `dispel:coral [tau=1]` is CORAL + DISPEL [tau=1]."""

    def written(found: re.Match[str]) -> str:
        return " + ".join(PROPER.get(each, each) for each in reversed(found[0].split(":")))

    return re.sub(r"^[^(\[]*[^(\[ ]", written, name)


def _table(grid: Grid, label: str) -> Iterator[str]:
    wraps = max(len(row[0]) for row in grid.rows) > WRAPPED
    first_column = r"p{0.26\linewidth}" if wraps else "l"
    ragged = r"\raggedright " if wraps else ""
    header, *rows = (ragged + " & ".join(map(_text, row)) + r" \\" for row in grid.rows)
    yield r"\begin{table}[htbp]"
    yield r"\centering\footnotesize\setlength{\tabcolsep}{3pt}"
    yield rf"\caption{{{_text(' '.join([grid.caption, *grid.notes]))}}}"
    yield rf"\label{{tab:{label}}}"
    yield rf"\begin{{tabular}}{{{first_column}{'r' * (len(grid.rows[0]) - 1)}}}"
    yield from (r"\toprule", header, r"\midrule", *rows, r"\bottomrule")
    yield r"\end{tabular}"
    yield r"\end{table}"


def _text(words: str) -> str:
    plain = one_line(proper(words) if isinstance(words, Name) else words)
    escaped = "".join(ESCAPES.get(char, char) for char in plain)
    return rf"\textbf{{{escaped}}}" if isinstance(words, Best) else escaped
