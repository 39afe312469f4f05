"""Writes the docs' tables from the records in benchmarks/results, and the API's signatures.

python -m benchmarks.page
"""

import functools
import inspect
import pathlib
import re
from collections.abc import Iterator, Sequence
from statistics import median

import dgjax
from benchmarks import halving
from benchmarks.accelerator import tables as accelerator_tables
from benchmarks.accelerator.__main__ import VERSION
from benchmarks.papers import cues, generators
from benchmarks.papers import lrdg as lrdg_tables
from benchmarks.papers import tables as paper_tables
from benchmarks.ranking import tables as ranking_tables
from benchmarks.sites import choice, drift, networks, students, tuning
from benchmarks.sites import labels as site_labels
from benchmarks.sites import tables as site_tables
from dgjax.experiments.report import document, summary
from dgjax.experiments.results import read_runs
from dgjax.runtime import storage

ROOT = pathlib.Path(__file__).parent.parent
RECORDS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), *sorted(RECORDS.glob("*.md"))]
SHOWN = {  # the rows of a study that docs/results.md has room for
    "dispel_frozen": [
        "ERM",
        "DISPEL, frozen generator",
        "DISPEL, plain layer",
        "DISPEL, temperature 1",
        "DISPEL on the base's own features",
        "The base averaged with a probe on the generator",
        "Global mask",
        "Refitted head",
        "DISPEL, DINOv2 generator",
    ],
}
HEADLINE = {"dispel_cpu": "DISPEL", "dispel_frozen": "DISPEL, frozen generator", "lrdg_cpu": "LRDG"}
Table = Sequence[Sequence[str]]


def markdown(table: Table) -> str:
    header, *rows = table
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


@functools.cache
def studies() -> dict[str, paper_tables.Runs]:
    return {folder.name: paper_tables.read(folder) for folder in sorted(paper_tables.RECORDS.iterdir())}


def ranking(*seeds: int) -> paper_tables.Runs:
    return ranking_tables.with_seeds(ranking_tables.read(ranking_tables.RECORDS / "PACS"), seeds)


def accelerator(name: str) -> dict[str, Table]:
    record = storage.read_record(RECORDS / name / "record.json", "accelerator", VERSION)
    return {f"{name} {part}": table for part, table in accelerator_tables.of(record, RECORDS / name).items()}


def speeds(name: str) -> Table:
    """A ratio is dgjax's speed over the other side's."""
    table = [["Row", "Images", "dgjax, images/s", "Against", "Peak GB"]]
    for row, found in storage.read_record(RECORDS / f"{name}.json", "benchmark", 1)["rows"].items():
        if found["sides"]:
            (_, ours), *others = found["sides"].items()
            middle, low, high = (found["images"] / pick(ours["seconds"]) for pick in (median, max, min))
            ratios = (
                f"{side}: {middle * median(it['seconds']) / found['images']:.2f}" for side, it in others
            )
            speed = f"{middle:,.0f} ({low:,.0f}–{high:,.0f})"
            peak = f"{ours['peak_bytes'] / 1e9:.1f}"
            table.append([f"`{row}`", str(found["images"]), speed, "; ".join(ratios), peak])
    return table


def probe() -> Table:
    (section,) = document.sections(summary.summarise(read_runs(storage.resolve(RECORDS / "pacs")), "source"))
    return section.grids[0].rows


def sites() -> dict[str, list[list[str]]]:
    runs = site_tables.read(site_tables.RECORDS)
    tables = (site_tables.accuracies, site_tables.doubts, site_tables.fine_tuned)
    made = {f"sites {table.__name__}": table(runs) for table in tables}
    accuracies = made["sites accuracies"]
    if "erm" not in runs["PACS"]:  # DISPEL's study has the same preset
        header, _, erm, *_ = accuracies
        first_seed = ranking_tables.with_seeds(studies()["dispel_frozen"], [0])
        erm[header.index("PACS")] = f"{100 * ranking_tables.mean(first_seed, 'ERM', 'accuracy'):.1f} / -"
    # These rows were measured with a reference and a range that models no longer have.
    outdated = ("Unfamiliar", "Runs inside", "Points gained")
    made["sites doubts"] = [row for row in made["sites doubts"] if not row[0].startswith(outdated)]
    return made


def headline() -> Table:
    table = [["Method", "Unseen domains", "Accuracy, %", "Points over its ERM", "95% interval", "Seeds"]]
    sets, recipe, *_ = choice.table()
    balanced = f"{recipe[sets.index('PACS')]}, balanced"
    table.append(["The recipe, on 300 images of each domain", "all four", balanced, "", "", "1"])
    for study, name in HEADLINE.items():
        runs = studies()[study]
        targets, seeds = paper_tables.covered(runs, name)
        where = "all four" if len(targets) == len(paper_tables.TARGETS) else ", ".join(targets)
        accuracy = 100 * ranking_tables.mean(runs, name, "accuracy")
        gain = paper_tables.gain_cells(runs, name)
        table.append([name, where, f"{accuracy:.1f}", *gain, str(len(seeds))])
    return table


def api() -> Iterator[str]:
    for name in (name for name in dgjax.__all__ if inspect.isfunction(getattr(dgjax, name))):
        function = getattr(dgjax, name)
        plain = [
            each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()
        ]
        text = re.sub(r"^    (\w+):", r"- `\1`:", inspect.getdoc(function) or "", flags=re.MULTILINE)
        yield f"### {name}\n\n```python\ndgjax.{name}{inspect.Signature(plain)}\n```"
        yield text.replace("Args:\n", "").replace("\n        ", "\n  ")


def rebuilt() -> dict[pathlib.Path, str]:
    """Each page, with what lies between `<!-- NAME -->` and `<!-- end -->` written afresh."""
    tables: dict[str, Table] = {name: paper_tables.gains(runs) for name, runs in studies().items()}
    tables |= {f"{name} in brief": paper_tables.gains(studies()[name], rows) for name, rows in SHOWN.items()}
    tables["ranking"] = ranking_tables.ranking(ranking(0))
    tables["ranking repeated"] = ranking_tables.repeated(ranking(0, 1, 2))
    for name in (name for name in studies() if name.startswith("lrdg")):
        tables[f"{name} effects"] = lrdg_tables.effects(studies()[name])
    tables["lrdg stage one"] = lrdg_tables.stage_one(studies()["lrdg_plain"])
    tables |= accelerator("h200") | accelerator("cpu") | sites()
    tables |= {name: speeds(name) for name in ("networks", "families", "pipeline", "growth", "huge_pages")}
    tables["sweep"] = [row[:-1] for row in speeds("sweep")]  # its record has no child's memory
    tables |= {"probe": probe(), "headline": headline(), "site labels": site_labels.table()}
    tables |= {"recipe choice": choice.table(), "recipe tuning": tuning.table()}
    tables |= {"cues": cues.table(), "generators": generators.table(), "students": students.table()}
    tables |= {"drift": drift.table(), "drift chosen on": drift.table(chosen_on=True)}
    tables["halving"] = halving.table(
        storage.read_record(RECORDS / "halving.json", "halving_benchmark", 1)["sides"]
    )
    tables["recipe networks"] = networks.table()
    tables["drift in brief"] = [row for row in tables["drift"] if not row[0].startswith("Of those")]
    parts = {name: markdown(table) for name, table in tables.items()} | {"api": "\n\n".join(api())}

    def filled(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n\n{parts[found[1]]}\n\n<!-- end -->"

    return {
        page: re.sub(r"(?s)<!-- ([\w ]+) -->.*?<!-- end -->", filled, page.read_text("utf-8"))
        for page in PAGES
    }


if __name__ == "__main__":
    for path, page in rebuilt().items():
        path.write_text(page, "utf-8")
