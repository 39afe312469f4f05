"""The table that a paper needs: methods by unseen domain, under their titles.

A caption says what the figures are and what limits them. Advice belongs in the other formats.
"""

import re
from collections import Counter
from collections.abc import Iterator

from dgjax.experiments.report import document, published, ranking
from dgjax.experiments.report.blocks import Bold, Grid, traits
from dgjax.experiments.report.summary import Report
from dgjax.runtime.words import one_line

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


def latex(report: Report, with_published: bool = False) -> str:
    """One table for each data set and protocol. A label stays the same when runs are added."""
    found = []
    for part in ranking.rankings(report):
        label = f"{part.setup.dataset} {part.setup.protocol}"
        found.append((label, _measured(part)))
        theirs = published.grid(*part.rows.setup)
        if with_published and theirs.rows[1:]:
            short = [[*row[:-1], row[-1].rpartition(", ")[2]] for row in theirs.rows]  # to fit a page
            found.append((f"{label} published", theirs._replace(rows=short)))
    parts = [r"% Needs \usepackage{booktabs}"]
    uses = Counter[str]()
    for words, grid in found:
        label = "-".join(re.findall("[a-z0-9]+", words.lower()))
        uses[label] += 1
        parts.append("\n".join(_table(grid, label if uses[label] == 1 else f"{label}-{uses[label]}")))
    return "\n\n".join(parts)


def _measured(report: Report) -> Grid:
    setups = set(report.rows.setup)
    own = traits(report.setup)
    shared = [text for key, text in own.items() if text and all(traits(each)[key] == text for each in setups)]
    about = ", ".join([report.setup.dataset, f"{report.setup.protocol} protocol", *shared])
    grid = ranking.by_target(report, "label")
    notes = [*grid.notes, *ranking.caveats(report.chosen, report.rows.set_index("row").label)]
    if any(isinstance(cell, Bold) for row in grid.rows for cell in row):
        notes.insert(0, ranking.BOLD)
    if any(setup.differs_from_published for setup in setups):
        notes.append("The data is not the published benchmark.")
    return Grid(f"{about}. {grid.caption}", grid.rows, [*notes, *document.kept_out(report)])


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
    escaped = "".join(ESCAPES.get(char, char) for char in one_line(words))
    return rf"\textbf{{{escaped}}}" if isinstance(words, Bold) else escaped
