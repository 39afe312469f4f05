"""The opening of a report: every method that was scored on the same images, whatever its network."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dgjax.experiments.report.blocks import Grid, Section, marked, percent, with_error, with_traits
from dgjax.experiments.report.summary import TIE, Row, Table
from dgjax.experiments.results import Setup
from dgjax.experiments.selection import RULES, group
from dgjax.runtime.words import count, listed
from dgjax.scoring.metrics import LEVEL

MEANINGS = {
    "accuracy": "± is the standard error over seeds only. Validation is on the sources.",
    "balanced": "Balanced is the mean recall over classes. Guessing always names the commonest class.",
    "gain": "The gain is in points over erm, or over a post-hoc method's base, and with ? it may be chance.",
    "new domain": f"New domain is the {LEVEL:.0%} range for another, from the spread over these domains.",
}


class Entrant(NamedTuple):
    name: str
    setup: Setup
    row: Row


class Ranking(NamedTuple):
    title: str
    rule: str
    targets: Sequence[str]
    entrants: Sequence[Entrant]  # in the tables' order

    @property
    def ranked(self) -> list[Entrant]:
        """Best first. A mean over other targets would not compare, so only those that have all are here."""
        whole = (each for each in self.entrants if len(each.row.accuracy) == len(self.targets))
        return sorted(whole, key=lambda each: -each.row.average.mean if each.row.average else 0)


def rankings(tables: Sequence[Table]) -> Iterator[Ranking]:
    """One for each data set and protocol that has a finished run."""
    groups = list(group(tables, lambda table: table.setup.test_images).values())
    titles = [f"Ranking on {own[0].setup.dataset}, {own[0].setup.protocol} protocol" for own in groups]
    for title, own in zip(titles, groups, strict=True):
        setups = [table.setup for table in own]
        entrants = [
            Entrant(with_traits(row.name, table.setup, setups), table.setup, row)
            for table in own
            for row in table.rows
            if row.accuracy
        ]
        version = f", data {setups[0].fingerprint[:8]}" if titles.count(title) > 1 else ""
        targets = sorted({target for each in entrants for target in each.row.accuracy})
        if targets:
            yield Ranking(title + version, own[0].rule, targets, entrants)


def section(ranking: Ranking) -> Section:
    grids = [_ranks(ranking)] if ranking.ranked else []
    if not grids or len({each.setup for each in ranking.entrants}) > 1:
        grids.append(by_target(ranking))
    return Section(ranking.title, grids, _answer(ranking))


def _answer(ranking: Ranking) -> str:
    """It opens with no method's name, which would have to take a capital."""
    ranked = ranking.ranked
    average = ranked[0].row.average if ranked else None
    if average:
        where = "unseen domains" if len(ranking.targets) > 1 else f"the unseen {ranking.targets[0]}"
        verb = "leads with" if len(ranked) > 1 else "scores"
        lost = ", no better than always guessing" if _guesses(ranked[0].row) else ""
        opening = f"on {where}, {_short(ranked[0], ranking)} {verb} {percent(average.mean)}%{lost}"
    else:
        opening = "the rows have different targets, so none is ranked"
    sentence = "; ".join([opening, *_what_helped(ranking)])
    if ranking.rule == "oracle":
        return f"With settings chosen on the target: {sentence}."
    return f"{sentence[0].upper()}{sentence[1:]}."


def _short(entrant: Entrant, ranking: Ranking) -> str:
    namesakes = sum(each.row.name == entrant.row.name for each in ranking.entrants)
    name = entrant.name if namesakes > 1 else entrant.row.name
    return f"{name} (using the target)" if any(run.adapted for run in entrant.row.chosen) else name


def _with_gain(entrant: Entrant, gain: float, ranking: Ranking) -> str:
    other = ", with another backbone or size" if entrant.row.against_another_table else ""
    return f"{_short(entrant, ranking)} ({percent(gain, '+')} points{other})"


def _what_helped(ranking: Ranking) -> Iterator[str]:
    gains = [(each, each.row.average_difference) for each in ranking.entrants if each.row.average_difference]

    def named(verdict: str) -> str:
        own = sorted((pair for pair in gains if pair[1].verdict == verdict), key=lambda p: -abs(p[1].mean))
        return listed((_with_gain(each, gain.mean, ranking) for each, gain in own), 3)

    if named("better"):
        yield f"{named('better')} helped"
    elif any(gain.seeds > 1 for _, gain in gains):
        yield "no method helped by more than chance"
    elif gains:
        yield "one seed cannot show that any method helped"
    if named("worse"):
        yield f"{named('worse')} did harm"


def _guesses(row: Row) -> bool:
    guessing = row.over_targets("guessing_accuracy")
    return bool(guessing and row.average and row.average.mean <= guessing + TIE and guessing < 1)


def _ranks(ranking: Ranking) -> Grid:
    ranked = ranking.ranked
    rows = [["method", "accuracy", "balanced", "guessing", "validation", "gain", "new domain"]]
    for name, _, row in ranked:
        shares = map(row.over_targets, ("balanced_accuracy", "guessing_accuracy", "validation_accuracy"))
        gain = row.average_difference
        span = row.new_domain
        unsure = "?" if gain and gain.verdict == "cannot tell" else ""
        rows.append(
            [
                name,
                marked(with_error(row.average), row.average, [each.row.average for each in ranked]),
                *map(percent, shares),
                percent(gain and gain.mean, "+") + unsure,
                f"{100 * span[0]:.0f} to {100 * span[1]:.0f}" if span else "-",
            ]
        )
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    notes = [MEANINGS[title] for title, *_ in columns if title in MEANINGS]
    if len(ranking.targets) == 1:
        notes.append("One target cannot say how a new domain will go. Sweep over every target.")
    for targets, own in group(ranked, lambda each: tuple(each.row.no_better_than_guessing)).items():
        who = f"{listed(each.name for each in own)} {'does' if len(own) == 1 else 'do'}"
        if targets:
            notes.append(f"Warning: {who} no better than always guessing on {', '.join(targets)}.")
    notes += [
        f"{each.name} {caveat}."
        for each in ranked
        for caveat in sorted({run.caveat for run in each.row.chosen if run.caveat})
    ]
    partial = [each.name for each in ranking.entrants if len(each.row.accuracy) < len(ranking.targets)]
    if partial:
        notes.append(f"Not ranked, for want of some targets: {listed(partial)}.")
    caption = f"Mean accuracy on unseen {listed(ranking.targets, 6)}, %. Selected by {RULES[ranking.rule]}."
    return Grid(caption, list(zip(*columns, strict=True)), notes)


def by_target(ranking: Ranking) -> Grid:
    """With one source in each row, this is the single-source table."""
    every = [each.row for each in ranking.entrants]
    most_seeds = max(estimate.seeds for row in every for estimate in row.accuracy.values())
    uneven = len(ranking.ranked) < len(ranking.entrants)
    averages = [] if uneven else [row.average for row in every]
    rows = [["method", *ranking.targets, "average"]]
    for name, setup, row in ranking.entrants:
        cells = []
        for target in ranking.targets:
            text = "source" if target in setup.sources else cell_text(row, target, ranking.rule, most_seeds)
            column = [each.accuracy.get(target) for each in every]
            cells.append(marked(text, row.accuracy.get(target), column))
        rows.append([name, *cells, marked(with_error(row.average), row.average, averages)])
    if len(ranking.targets) == 1:
        rows = [row[:-1] for row in rows]
    notes = ["Each average is over its own row's targets."] if uneven else []
    caption = f"Accuracy by unseen domain, % (± over seeds only). Selected by {RULES[ranking.rule]}."
    return Grid(caption, rows, notes)


def cell_text(row: Row, target: str, rule: str, most_seeds: int) -> str:
    """A mean with its error, and what it lacks."""
    if target not in row.cells:
        return "not run"
    cell = row.cells[target]
    lacks = {status: len(cell.having(status)) for status in ("failed", "missing")}
    lacks["no folds"] = cell.without_folds(rule)
    if target not in row.accuracy:
        return ", ".join(what for what, number in lacks.items() if number) or "no folds"
    estimate = row.accuracy[target]
    flags = [count(estimate.seeds, "seed")] if estimate.seeds < most_seeds else []
    flags += [f"{number} {what.replace('no ', 'without ')}" for what, number in lacks.items() if number]
    return with_error(estimate) + (f" ({', '.join(flags)})" if flags else "")
