"""Scores saved models on labelled images, matching classes by name.

  dgjax evaluate --model=DIR PACS/sketch
  dgjax evaluate --model=DIR --csv PACS/sketch > rows.csv
  dgjax evaluate --model=DIR --model=OTHER PACS/sketch --out=report.html

Later models are compared with the first, image by image. The page shows some of the images.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dgjax.cli import options, process
from dgjax.cli.predict import add_by_group, split_overrides  # noqa: F401 (`main` calls it)
from dgjax.errors import ConfigError
from dgjax.runtime.console import print_csv, printable, table

if TYPE_CHECKING:
    from dgjax.inference.comparison import Compared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", help="<class>/<image> or <domain>/<class>/<image> folders, or any other layout"
    )
    parser.add_argument(
        "--model",
        required=True,
        action="append",
        metavar="DIR",
        help="a saved model's folder; repeat to compare",
    )
    options.add_context(parser)
    options.add_max_error(parser)
    parser.add_argument("--positive", metavar="CLASS", help="of two classes, the one to detect")
    add_by_group(parser)
    parser.add_argument("--csv", action="store_true", help="print a row of CSV for each image")
    parser.add_argument("--out", metavar="FILE.html", help="write a page with charts and the worst mistakes")
    parser.add_argument(
        "--pictures", type=int, default=12, metavar="N", help="the most that the page shows (default: 12)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not such a page")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    if args.csv and args.json:
        raise ConfigError("Choose one of --csv and --json.")
    from dgjax.inference import comparison, evaluation
    from dgjax.model.saving import load

    if args.out is not None:
        from dgjax.analysis.page import writing

        writing.check_out(
            "evaluate",
            args.out,
            args.model,
            [args.path, args.lists, args.context],
            args.overwrite,
            args.pictures,
        )
    process.keep_compilations()
    models = [load(folder) for folder in args.model]
    widest = max(models, key=lambda model: len(model.spec.classes))
    domains = evaluation.read_labelled(widest, args.path, **options.reading_options(args))
    found = evaluation.assess(models, domains, args.context, args.max_error, args.positive, args.by_group)
    compared = comparison.named(found)
    result = _result(compared)
    if args.out is not None:
        writing.write_evaluation(compared, args.out, args.pictures)
        result["page"] = args.out
    if args.csv:
        print_csv(_csv_rows(compared))
        return None, ""
    return result, "\n\n".join(_paragraphs(compared))


def _result(compared: Compared) -> dict[str, Any]:
    """The first model's scores. With several, `models` has each one's, and its `gain` over the first."""
    from dgjax.inference import comparison

    scores = {}
    for name, evaluation in compared.items():
        scores[name] = evaluation.scores | {
            "sources": comparison.sources_among(evaluation),
            "unknown_sources": bool(evaluation.model.card.get("unknown_sources")),
        }
    first = next(iter(scores.values()))
    if len(scores) == 1:
        return first
    gains = {name: gain._asdict() for name, gain in comparison.gains(compared).items()}
    models = [
        {"model": compared[name].model.path, "gain": gains.get(name), **scores[name]} for name in scores
    ]
    return first | {"models": models}


def _csv_rows(compared: Compared) -> Iterator[dict[str, Any]]:
    """A mark that only some of the models can judge is blank for the others."""
    firsts = [evaluation.rows[0] for evaluation in compared.values()]
    marks = [mark for mark in ("unfamiliar", "abstain") if any(mark in row for row in firsts)]
    for evaluation in compared.values():
        for row in evaluation.rows:
            cells = {name: value for name, value in row.items() if name not in marks}
            cells["correct"] = int(row["label"] == row["predicted"])
            cells |= {mark: int(row[mark]) if mark in row else "" for mark in marks}
            if len(compared) > 1:
                cells["model"] = evaluation.model.path
            yield cells


def _paragraphs(compared: Compared) -> Iterator[str]:
    """The mistakes come first, so that the scores are what stays on the screen."""
    from dgjax.inference import comparison

    columns = {name: evaluation.scores for name, evaluation in compared.items()}
    first = next(iter(columns.values()))
    if first["mistakes"] and len(compared) == 1:
        lines = (
            f"{row.get('group', row['path'])}: {row['label']}, taken for {row['predicted']}"
            for row in first["mistakes"]
        )
        yield "\n".join([f"Mistakes ({len(first['mistakes']):,}):", *map(printable, lines)])
    for name, scores in columns.items():
        yield f"{printable(name)}\n" * (len(columns) > 1) + table(comparison.by_class(scores))
    unit = comparison.unit(first)
    for domain in first["domains"]:
        own = {
            name: scores["domains"][domain] for name, scores in columns.items() if domain in scores["domains"]
        }
        yield _table(domain, own, unit)
    if len(first["domains"]) > 1:
        yield _table("all", columns, unit)
    yield f"Always guessing the commonest class scores {comparison.percent(first['guessing_accuracy'])}."
    yield from map(printable, comparison.verdicts(compared))
    yield from map(printable, comparison.caveats(compared))


def _table(title: str, columns: dict[str, Any], unit: str) -> str:
    from dgjax.inference.comparison import counted, interval, percent, side_by_side

    rows = [[title]]
    for name in columns:
        rows[0] += [name if len(columns) > 1 else "score", "95% interval", "of"]
    for measure, scores in side_by_side([*columns.values()]).items():
        rows.append([measure])
        for score in scores:
            rows[-1] += (
                [percent(score.value), interval(score), counted(score, unit)] if score else ["-", "", ""]
            )
    return table(rows)
