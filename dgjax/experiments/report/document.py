"""A report in words: the rankings, and then each table's grids and notes."""

from collections.abc import Iterator, Sequence

from dgjax.experiments.report import domainbed, published, ranking, searches
from dgjax.experiments.report.blocks import Grid, Name, Section, interval, marked, percent, traits, with_error
from dgjax.experiments.report.statistics import Difference
from dgjax.experiments.report.summary import Row, Table, mean_of
from dgjax.experiments.results import Run, Setup
from dgjax.experiments.selection import RULES, group
from dgjax.runtime.console import duration
from dgjax.scoring.metrics import LEVEL

LISTED = 8  # unfinished runs named under a table


def whole(tables: Sequence[Table], with_published: bool = False) -> list[Section]:
    return [*map(ranking.section, ranking.rankings(tables)), *sections(tables, with_published)]


def sections(tables: Sequence[Table], with_published: bool = False) -> list[Section]:
    """One for each table."""
    namesakes = group(tables, lambda table: _title(table.setup))
    found = []
    for table in tables:
        title = _title(table.setup)
        grids = [_accuracies(table), _differences(table), _costs(table)]
        if with_published:
            grids.append(published_grid(table.setup))
        grids += searches.grids(table)
        version = _version(table.setup, [each.setup for each in namesakes[title]])
        found.append(Section(title + version, [g for g in grids if len(g.rows) > 1 or g.notes]))
    return found


def _version(setup: Setup, namesakes: Sequence[Setup]) -> str:
    """What tells a table from others of its title."""
    data = f", data {setup.fingerprint[:8]}" if len({each.fingerprint for each in namesakes}) > 1 else ""
    networks = {each.network for each in namesakes}
    return data + (f", network {setup.network[:8] or 'not recorded'}" if len(networks) > 1 else "")


def _title(setup: Setup) -> str:
    parts = [f"{setup.protocol} protocol", *traits(setup).values()]
    return f"{setup.dataset}: {', '.join(filter(None, parts))}"


def _accuracies(table: Table) -> Grid:
    several = len(table.targets) > 1
    rows = [["method", *table.targets, *(["average"] if several else []), "seeds"]]
    for row in table.rows:
        counts = sorted({each.seeds for each in row.accuracy.values()} or {0})
        seeds = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        cells = [
            marked(
                ranking.cell_text(row, target, table.rule, counts[-1]),
                row.accuracy.get(target),
                [each.accuracy.get(target) for each in table.rows],
            )
            for target in table.targets
        ]
        if several:
            cells.append(marked(with_error(row.average), row.average, [each.average for each in table.rows]))
        rows.append([Name(row.name), *cells, seeds])
    caption = (
        "Accuracy on the unseen domain, % (mean ± standard error, over seeds only). "
        f"Selected by {RULES[table.rule]}."
    )
    notes = [*searches.warnings(table), *_remarks(table), *kept_out_notes(table.rows), *_unfinished(table)]
    return Grid(caption, rows, notes)


def kept_out_notes(rows: Sequence[Row]) -> list[str]:
    runs = [run for row in rows for run in row.chosen if run.kept_out]
    numbers = []
    for target, own in sorted(group(runs, lambda run: run.target).items()):
        counts = {run.kept_out for run in own}
        numbers.append(f"{'up to ' if len(counts) > 1 else ''}{max(counts):,} of {target}")
    if not numbers:
        return []
    return [
        f"Images that share a patient or a picture with the sources are not scored: {', '.join(numbers)}."
    ]


def _remarks(table: Table) -> Iterator[str]:
    cells = [cell for row in table.rows for cell in row.cells.values()]
    theirs = table.setup.protocol.startswith(domainbed.PROTOCOL)
    if table.rule == "oracle":
        part = "a held-out fifth of" if table.setup.protocol == "domainbed" else "the very images scored in"
        yield (
            f"Oracle: settings were chosen on {'a held-out part of' if theirs else part} the target, "
            "so these figures are optimistic and are not domain generalization."
        )
    if table.rule == "leave-one-out" and any(
        cell.without_folds(table.rule) or (theirs and not cell.chosen) for cell in cells
    ):
        fix = (
            "DomainBed's runs with two test domains" if theirs else "`dgjax sweep --selection=leave-one-out`"
        )
        yield f"Candidates without all their folds cannot be chosen. The folds come from {fix}."
    if theirs:
        yield "DomainBed prints the same means with smaller errors: its variance divides by n, not n - 1."
    if table.setup.differs_from_published:
        yield "This copy of the data is not the published one, so these figures do not compare with papers'."
    if table.setup.other_names:
        yield f"Some runs knew the same data or weights as {', '.join(table.setup.other_names)}."
    if any(" (code " in row.name for row in table.rows):
        yield "Each version of your own code has a row, named by the `contents.code` of its results."
    most = {row.name: _most_candidates(row) for row in table.rows}
    if not theirs and max(most.values()) > 1:
        counts = ", ".join(f"{name} {number}" for name, number in most.items() if number)
        yield f"Candidates for each target and seed, at most: {counts}. Each is listed below."
    for row in table.rows:
        caveats = {run.caveat for cell in row.cells.values() for run in cell.runs if run.caveat}
        yield from (f"{row.name} {caveat}." for caveat in sorted(caveats))
    if any(run.variant for cell in cells for run in cell.runs):
        yield "Each setting has a row. To choose one by these figures is to use the target."
    elif any(
        row.name.endswith("]") and row.chosen and row.chosen[0].method != row.name for row in table.rows
    ):
        yield "A row with brackets has other settings on other seeds, so it is kept apart from its method's."


def _most_candidates(row: Row) -> int:
    return max((cell.candidates(seed) for cell in row.cells.values() for seed in cell.chosen), default=0)


def _unfinished(table: Table) -> list[str]:
    runs = (
        run for row in table.rows for c in row.cells.values() for run in c.runs if run.status != "finished"
    )
    groups = group(runs, lambda run: (run.status, run.method, run.target))
    lines = [_lack(each) for _, each in sorted(groups.items())]
    if len(lines) <= LISTED:
        return lines
    return [*lines[:LISTED], f"And {len(lines) - LISTED} more cells lack runs."]


def _lack(runs: Sequence[Run]) -> str:
    first = runs[0]
    seeds = sorted({run.seed for run in runs})
    noun = "seeds" if len(seeds) > 1 else "seed"
    where = f"{first.method} on {first.target}, {noun} {', '.join(map(str, seeds))}"
    cause = first.error and first.error.split(". ")[0].rstrip(".") + "."  # the rest is advice
    return f"{first.status.capitalize()}: {where}. {cause or ''}".strip()


def _differences(table: Table) -> Grid:
    rows = [["method", "against", "target", "difference", f"{LEVEL:.0%} interval", "seeds", "verdict"]]
    shown: list[Difference] = []
    for row in table.rows:
        overall = row.average_difference if len(table.targets) > 1 else None
        for target, each in [*row.differences.items(), *([("average", overall)] if overall else [])]:
            figures = [percent(each.mean, "+"), interval(each), str(each.seeds), each.verdict]
            rows.append([Name(row.name), Name(row.against), target, *figures])
            shown.append(each)
    notes = list(_interval_notes(shown))
    alone = [r.name for r in table.rows if r.chosen and r.chosen[0].method != "erm" and not r.differences]
    if alone:
        notes.append(
            f"No erm run shares sources, a target and a seed with {', '.join(alone)}. Add erm to the sweep."
        )
    if any(row.differences and row.against_another_table for row in table.rows):
        notes.append("An erm from another table is scored on the same images, and differs as its name says.")
    return Grid("Paired differences, in points, on the same split and seed.", rows, notes)


def _interval_notes(shown: Sequence[Difference]) -> Iterator[str]:
    covers = {each.covers for each in shown}
    if "seeds and test images" in covers:
        yield "Intervals allow for seeds and test images. Each holds alone, for these domains only."
    if "seeds" in covers:
        yield "Where no predictions were kept for single images, an interval allows for seeds only."
    if any(each.seeds == 1 for each in shown):
        only = "an interval allows for test images only, and " if "test images" in covers else ""
        yield f"With one seed, {only}there is no verdict: other seeds may differ. Run three or more."


def _costs(table: Table) -> Grid:
    rows = [["method", "worst domain", "calibration error", "training time"]]
    for row in (row for row in table.rows if row.chosen):
        worst = f"{percent(row.accuracy[row.worst].mean)} ({row.worst})" if row.worst else "-"
        seconds = mean_of(row.chosen, "seconds")
        error = mean_of(row.chosen, "calibration_error")
        rows.append([Name(row.name), worst, percent(error), "-" if seconds is None else duration(seconds)])
    caption = "Worst domain and calibration error, %, and the time to train one model with its parents."
    return Grid(caption, rows)


def published_grid(setup: Setup) -> Grid:
    caption = "Published accuracy, %. Copied from the papers, not measured here."
    domains, figures = published.figures_for(setup)
    rows = [["method", "backbone", *domains, "average", "paper"]]
    for each in figures:
        average, *values = (f"{value:.{each.decimals}f}" for value in (each.average, *each.domains))
        values = values or ["-"] * len(domains)
        rows.append([Name(f"{each.method} (published)"), each.backbone, *values, average, each.paper])
    note = "The papers train at full size, each under its own protocol. Compare rows of one paper only."
    notes = [*published.caveats(setup), note]
    none = [f"No published figures are known for {setup.dataset}."]
    return Grid(caption, rows, notes if figures else none)
