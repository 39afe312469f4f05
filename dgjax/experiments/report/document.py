"""A report in words: the rankings, and then each setup's grids and notes."""

from collections.abc import Iterator

import pandas as pd

from dgjax.experiments.report import domainbed, published, ranking, searches
from dgjax.experiments.report.blocks import Grid, Section, interval, percent, traits
from dgjax.experiments.report.summary import Report
from dgjax.experiments.results import Setup
from dgjax.runtime.console import duration
from dgjax.runtime.words import listed

LISTED = 8  # unfinished runs named under a table


def whole(report: Report, with_published: bool = False) -> list[Section]:
    return [*ranking.sections(report), *sections(report, with_published)]


def sections(report: Report, with_published: bool = False) -> Iterator[Section]:
    """One for each setup."""
    for part in report.by("setup"):
        grids = [_accuracies(part), _differences(part), _costs(part)]
        if with_published:
            grids.append(published.grid(part.setup))
        grids += searches.grids(part)
        yield Section(_title(part.setup, report), [grid for grid in grids if grid.rows[1:] or grid.notes])


def _title(setup: Setup, report: Report) -> str:
    def words(setup: Setup) -> str:
        parts = filter(None, [f"{setup.protocol} protocol", *traits(setup).values()])
        return f"{setup.dataset}: {', '.join(parts)}"

    title = words(setup)
    namesakes = [each for each in set(report.rows.setup) if words(each) == title]
    if len({each.fingerprint for each in namesakes}) > 1:
        title += f", data {setup.fingerprint[:8]}"
    if len({each.network for each in namesakes}) > 1:
        title += f", network {setup.network[:8] or 'not recorded'}"
    return title


def _accuracies(report: Report) -> Grid:
    caveats = ranking.caveats(report.runs, report.rows.set_index("row").title)
    notes = [*searches.warnings(report), *_remarks(report), *caveats, *kept_out(report), *_unfinished(report)]
    return ranking.by_target(report, "title")._replace(notes=notes)


def kept_out(report: Report) -> Iterator[str]:
    runs = report.chosen
    numbers = [
        f"{'up to ' if counts.nunique() > 1 else ''}{counts.max():,} of {target}"
        for target, counts in runs[runs.kept_out > 0].groupby("target").kept_out
    ]
    if numbers:
        which = "Images that share a patient or a picture with the sources"
        yield f"{which} are not scored: {', '.join(numbers)}."


def _remarks(report: Report) -> Iterator[str]:
    setup = report.setup
    theirs = setup.protocol.startswith(domainbed.PROTOCOL)
    if report.rule == "oracle":
        part = (
            "a held-out part of" if theirs or setup.protocol == "domainbed" else "the very images scored in"
        )
        yield (
            f"Oracle: settings were chosen on {part} the target, "
            "so these figures are optimistic and are not domain generalization."
        )
    lacks_folds = report.cells.without_folds.any() or (theirs and not report.cells.seeds.all())
    if report.rule == "leave-one-out" and lacks_folds:
        fix = (
            "DomainBed's runs with two test domains" if theirs else "`dgjax sweep --selection=leave-one-out`"
        )
        yield f"Candidates without all their folds cannot be chosen. The folds come from {fix}."
    if theirs:
        yield "DomainBed prints the same means with smaller errors: its variance divides by n, not n - 1."
    if setup.differs_from_published:
        yield "This copy of the data is not the published one, so these figures do not compare with papers'."
    if setup.other_names:
        yield f"Some runs had the same data or weights under another name: {', '.join(setup.other_names)}."
    if any(" (code " in name for name in report.rows.name):
        yield "Each version of your own code has a row, named by the `contents.code` of its results."
    most = report.runs.groupby(["row", "target", "seed"]).size().groupby("row").max()
    if not theirs and most.max() > 1:
        counts = ", ".join(f"{row.title} {most[row.row]}" for row in report.rows.itertuples())
        yield f"Candidates for each target and seed, at most: {counts}. Each is listed below."
    if any(report.runs.variant):
        yield "Each setting has a row. To choose one by these figures is to use the target."
    elif any(name.endswith("]") for name in report.rows.name):
        yield "A row with brackets has other settings on other seeds, so it is kept apart from its method's."


def _unfinished(report: Report) -> list[str]:
    runs = report.runs[report.runs.status.isin(["failed", "missing"])]
    lines = []
    for (status, method, target), own in runs.groupby(["status", "method", "target"]):
        seeds = sorted(set(own.seed))
        where = (
            f"{report.title(method)} on {target}, seed{'s' if seeds[1:] else ''} {listed(map(str, seeds))}"
        )
        reason = own.reason.iloc[0]
        cause = f" {reason.split('. ')[0].rstrip('.')}." if reason else ""  # the rest is advice
        lines.append(f"{status.capitalize()}: {where}.{cause}")
    more = [f"And {len(lines) - LISTED} more cells lack runs."] if lines[LISTED:] else []
    return lines[:LISTED] + more


def _differences(report: Report) -> Grid:
    lines = [["method", "against", "target", "difference", "95% interval", "seeds", "verdict"]]
    notes = []
    cells = report.cells[report.cells.difference.notna()]
    for row in report.rows.itertuples():
        own = cells[cells.row == row.row]
        shown = list(zip(own.target, own.difference, strict=True))
        if row.difference and report.targets[1:]:
            shown.append(("average", row.difference))
        for target, each in shown:
            figures = [percent(each.mean, "+"), interval(each), str(each.seeds), each.verdict]
            lines.append([row.title, report.title(row.against), target, *figures])
        if shown and row.other_setup:
            notes = ["An ERM from another table is scored on the same images, and differs as its name says."]
    alone = report.rows.row.isin(report.chosen.row) & ~report.rows.row.isin(cells.row)
    if names := report.rows.title[alone & (report.rows.method != "erm")].tolist():
        notes.append(
            f"No ERM run shares sources, a target and a seed with {listed(names)}. Add it to the sweep."
        )
    caption = "Paired differences, in points, on the same split and seed."
    return Grid(caption, lines, [*_interval_notes(cells.difference), *notes])


def _interval_notes(differences: pd.Series) -> Iterator[str]:
    covers = {each.covers for each in differences}
    if "seeds and test images" in covers:
        yield "Intervals allow for seeds and test images, but not for other domains or for many comparisons."
    if "seeds" in covers:
        yield "Where no predictions were kept for single images, an interval allows for seeds only."
    if any(each.seeds == 1 for each in differences):
        only = "an interval allows for test images only, and " if "test images" in covers else ""
        yield f"With one seed, {only}there is no verdict: other seeds may differ. Run three or more."


def _costs(report: Report) -> Grid:
    lines = [["method", "worst domain", "calibration error", "training time"]]
    rows = report.rows.set_index("row")
    worst = report.cells.groupby("row").accuracy.min()
    means = report.chosen.groupby("row")[["calibration_error", "seconds"]].mean(skipna=False)
    for row, error, seconds in means.itertuples():
        domain = rows.worst_domain[row]
        figures = [f"{percent(worst[row])} ({domain})" if domain else "-", percent(error)]
        lines.append([rows.title[row], *figures, "-" if pd.isna(seconds) else duration(seconds)])
    caption = "Worst domain and calibration error, %, and the time to train one model with its parents."
    return Grid(caption, lines)
