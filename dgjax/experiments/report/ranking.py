"""The opening of a report: every method that was scored on the same images, whatever its network."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from dgjax.experiments.report.blocks import Bold, Grid, Section, percent, with_traits
from dgjax.experiments.report.selection import RULES
from dgjax.experiments.report.summary import Report
from dgjax.runtime.words import count, listed

Figures = Any  # a line of a report's `cells` or `rows`
BOLD = "Bold is the highest of a column, and only if its paired 95% interval puts it above its baseline."
MEANINGS = {
    "accuracy": "± is the standard error over seeds only. Validation is on the sources.",
    "balanced": "Balanced is the mean recall over classes. Guessing always names the commonest class.",
    "gain": "The gain is in points over ERM, or over a post-hoc method's base, and with ? it may be chance.",
    "new domain": "New domain is the 95% range for another, from the spread over these domains.",
}


def rankings(report: Report) -> list[Report]:
    """One for each data set and protocol. Each row's `label` is its title, with what sets its setup apart."""
    found = []
    for part in report.by("split"):
        setups = list(set(part.rows.setup))
        scored = part.cells[part.cells.seeds > 0]
        rows = part.rows[part.rows.row.isin(scored.row)]
        labels = [with_traits(row.title, row.setup, setups) for row in rows.itertuples()]
        if labels:
            cells = part.cells[part.cells.target.isin(scored.target) & part.cells.row.isin(scored.row)]
            found.append(part._replace(cells=cells, rows=rows.assign(label=labels)))
    return found


def ranked(ranking: Report) -> list[Figures]:
    """Best first. A mean over other targets would not compare, so only the rows that have all are here."""
    targets = (ranking.cells.seeds > 0).groupby(ranking.cells.row).sum()
    whole = ranking.rows[ranking.rows.row.map(targets) == len(ranking.targets)]
    return sorted(whole.itertuples(), key=lambda row: -round(row.accuracy, 9))


def sections(report: Report) -> Iterator[Section]:
    every = rankings(report)
    titles = [f"Ranking on {each.setup.dataset}, {each.setup.protocol} protocol" for each in every]
    for title, ranking in zip(titles, every, strict=True):
        version = f", data {ranking.setup.fingerprint[:8]}" if titles.count(title) > 1 else ""
        grids = [_ranks(ranking)] if ranked(ranking) else []
        if not grids or ranking.rows.setup.nunique() > 1:
            grids.append(by_target(ranking, "label"))
        yield Section(title + version, grids, _answer(ranking))


def _answer(ranking: Report) -> str:
    rows = ranked(ranking)
    opening = "the rows have different targets, so none is ranked"
    if rows:
        where = "unseen domains" if len(ranking.targets) > 1 else f"the unseen {ranking.targets[0]}"
        verb = "leads with" if len(rows) > 1 else "scores"
        lost = ", no better than always guessing" if _guesses(rows[0]) else ""
        opening = f"on {where}, {_short(rows[0], ranking)} {verb} {percent(rows[0].accuracy)}%{lost}"
    sentence = "; ".join([opening, *_what_helped(ranking)])
    if ranking.rule == "oracle":
        return f"With settings chosen on the target: {sentence}."
    return f"{sentence[0].upper()}{sentence[1:]}."


def _short(row: Figures, ranking: Report) -> str:
    name = row.label if (ranking.rows.title == row.title).sum() > 1 else row.title
    return f"{name} (using the target)" if row.adapted else name


def _what_helped(ranking: Report) -> Iterator[str]:
    compared = [row for row in ranking.rows.itertuples() if row.difference]
    named: dict[str, list[str]] = {"better": [], "worse": [], "cannot tell": []}
    for row in sorted(compared, key=lambda row: -abs(row.difference.mean)):
        other = ", with another backbone or size" if row.other_setup else ""
        gain = f"{percent(row.difference.mean, '+')} points{other}"
        named[row.difference.verdict].append(f"{_short(row, ranking)} ({gain})")
    if named["better"]:
        yield f"{listed(named['better'], 3)} helped"
    elif any(row.difference.seeds > 1 for row in compared):
        yield "no method helped by more than chance"
    elif compared:
        yield "one seed cannot show that any method helped"
    if named["worse"]:
        yield f"{listed(named['worse'], 3)} did harm"


def _guesses(figures: Figures) -> bool:
    """On a target with one class, guessing is perfect and says nothing."""
    return figures.accuracy - 1e-9 <= figures.guessing_accuracy < 1


def _ranks(ranking: Report) -> Grid:
    rows = ranked(ranking)
    lines = [["method", "accuracy", "balanced", "guessing", "validation", "gain", "new domain"]]
    for row in rows:
        shares = map(percent, (row.balanced_accuracy, row.guessing_accuracy, row.validation_accuracy))
        unsure = "?" if row.difference and row.difference.verdict == "cannot tell" else ""
        gain = percent(row.difference and row.difference.mean, "+") + unsure
        informative = row.new_domain not in (None, (0, 1))
        span = " to ".join(f"{100 * end:.0f}" for end in row.new_domain) if informative else "-"
        lines.append([row.label, _accuracy(row, rows[0].accuracy), *shares, gain, span])
    columns = [column for column in zip(*lines, strict=True) if set(column[1:]) != {"-"}]
    notes = [MEANINGS[title] for title, *_ in columns if title in MEANINGS]
    notes.append(f"As commands name them: {', '.join(dict.fromkeys(row.method for row in rows))}.")
    if len(ranking.targets) == 1:
        notes.append("One target cannot say how a new domain will go. Sweep over every target.")
    for row in rows:
        cells = ranking.cells[ranking.cells.row == row.row].itertuples()
        if targets := [cell.target for cell in cells if _guesses(cell)]:
            notes.append(f"Warning: {row.label} does no better than always guessing on {', '.join(targets)}.")
    notes += caveats(ranking.chosen, ranking.rows.set_index("row").label)
    if partial := ranking.rows.label[~ranking.rows.row.isin([row.row for row in rows])].tolist():
        notes.append(f"Not ranked, since they lack some targets: {listed(partial)}.")
    caption = (
        f"Mean accuracy on unseen {listed(ranking.targets, 6)}, %. Selected by {RULES[ranking.rule].by}."
    )
    return Grid(caption, list(zip(*columns, strict=True)), notes)


def caveats(runs: pd.DataFrame, names: pd.Series) -> list[str]:
    found = runs[["row", "caveat"]].dropna().drop_duplicates().sort_values(["row", "caveat"])
    return [f"{names[row]} {caveat}." for row, caveat in found.itertuples(index=False)]


def by_target(report: Report, names: str) -> Grid:
    """Rows by unseen domains. With one source in each row, this is the single-source table."""
    cells = {(cell.row, cell.target): cell for cell in report.cells.itertuples()}
    highest = report.cells.groupby("target").accuracy.max()
    seeds = int(report.cells.seeds.max())
    averaged = report.rows[report.rows.seeds > 0]
    comparable = averaged.row.isin([row.row for row in ranked(report)]).all()
    lines = [["method", *report.targets, "average"]]
    for row in report.rows.itertuples():
        line = [getattr(row, names)]
        for target in report.targets:
            if (row.row, target) in cells:
                line.append(_cell(cells[row.row, target], highest[target], seeds))
            else:
                line.append("source" if target in row.setup.sources else "not run")
        lines.append([*line, _accuracy(row, averaged.accuracy.max() if comparable else None)])
    if len(report.targets) == 1:
        lines = [line[:-1] for line in lines]
    spread = f"mean ± standard error over {seeds} seeds" if seeds > 1 else count(seeds, "seed")
    caption = f"Accuracy on each unseen domain, % ({spread}). Selected by {RULES[report.rule].by}."
    return Grid(caption, lines, [] if comparable else ["Each average is over its own row's targets."])


def _cell(cell: Figures, highest: float, most_seeds: int) -> str:
    lacks = {"failed": cell.failed, "missing": cell.missing, "without folds": cell.without_folds}
    if not cell.seeds:
        return ", ".join(what for what, number in lacks.items() if number) or "no folds"
    flags = [count(cell.seeds, "seed")] if cell.seeds < most_seeds else []
    flags += [f"{number} {what}" for what, number in lacks.items() if number]
    return _accuracy(cell, highest, f" ({', '.join(flags)})" if flags else "")


def _accuracy(figures: Figures, highest: float | None, flags: str = "") -> str:
    error = f" ± {percent(figures.stderr)}" if pd.notna(figures.stderr) else ""
    text = percent(figures.accuracy) + error + flags
    better = figures.difference and figures.difference.verdict == "better"
    return Bold(text) if better and percent(figures.accuracy) == percent(highest) else text
