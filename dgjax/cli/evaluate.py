"""Scores a saved model on labelled images, matching classes by name.

dgjax evaluate --model=DIR PACS/sketch
dgjax evaluate --model=DIR --csv PACS/sketch > rows.csv
"""

import argparse
from collections.abc import Iterator
from typing import Any

from dgjax.cli import options
from dgjax.errors import ConfigError
from dgjax.runtime.console import print_csv, printable, table

COLUMNS = {
    "balanced_accuracy": "balanced",
    "guessing_accuracy": "always guessing",
    "unfamiliar": "unfamiliar",
    "coverage": "answered",
    "answered_error": "of those, wrong",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", help="<class>/<image> or <domain>/<class>/<image> folders, or any other layout"
    )
    options.add_model(parser)
    options.add_context(parser)
    options.add_max_error(parser)
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out files that cannot be read")
    parser.add_argument("--csv", action="store_true", help="print a row of CSV for each image")
    options.add_tables(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    if args.csv and args.json:
        raise ConfigError("Choose one of --csv and --json.")
    from dgjax.inference.evaluation import scores_and_rows

    model = options.load_model(args)
    images = options.load_labelled(args, model)
    scores, rows = scores_and_rows(model, images, None, args.context, args.max_error)
    if args.csv:
        print_csv(map(_columns, rows))
        return None, ""
    scores["sources"] = [name for name in scores["domains"] if name in model.spec.sources]
    scores["unknown_sources"] = bool(model.card.get("unknown_sources"))
    return scores, "\n\n".join(_paragraphs(scores))


def _columns(row: dict[str, Any]) -> dict[str, Any]:
    marks = {name: int(value) for name, value in row.items() if isinstance(value, bool)}
    plain = {name: value for name, value in row.items() if name not in marks}
    return plain | {"correct": int(row["label"] == row["predicted"])} | marks


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def _paragraphs(scores: dict[str, Any]) -> Iterator[str]:
    """The mistakes come first, so that the scores are what stays on the screen."""
    if scores["mistakes"]:
        lines = (
            f"{each['path']}: {each['label']}, taken for {each['predicted']}" for each in scores["mistakes"]
        )
        yield "\n".join([f"Mistakes ({len(scores['mistakes']):,}):", *map(printable, lines)])
    parts = [*scores["domains"].items(), *([("all", scores)] if len(scores["domains"]) > 1 else [])]
    recall = (
        [label, *(_percent(each["recall"].get(label)) for _, each in parts)] for label in scores["recall"]
    )
    yield table([["recall", *(name for name, _ in parts)], *recall])
    columns = {key: title for key, title in COLUMNS.items() if key in scores}
    rows = [["", "images", "accuracy (95% interval)", *columns.values()]]
    for name, each in parts:
        shares = (each[key] for key in columns)
        shown = f"{name} (a source)" if name in scores["sources"] else name
        accuracy = f"{_percent(each['accuracy'])} ({100 * each['low']:.0f} to {100 * each['high']:.0f})"
        rows.append([shown, f"{each['images']:,}", accuracy, *map(_percent, shares)])
    yield table(rows)
    if len(scores["recall"]) > 1 and scores["accuracy"] <= scores["guessing_accuracy"]:
        yield "The model does no better here than always guessing the commonest class."
    if scores["sources"]:
        yield "The model was trained on the sources, so their accuracy says nothing of a new domain."
    if "uses_target" in scores:
        yield f"This model uses the target: {scores['uses_target']}."
    if scores["unknown_sources"]:
        yield "The model's sources are unknown, so it may have been trained on these images."
