"""Labels images with a saved model, printing as it goes.

  dgjax predict --model=DIR dog.jpg photos/
  dgjax predict --model=DIR --top-k=3 --csv photos/ > predictions.csv

An image is marked "unfamiliar" if it is far from all training images, and "abstain" if the model is unsure.
The CSV always has both columns, which are blank if the model cannot judge.
A file that cannot be read is named on stderr and the rest go on. The exit status is then 1, or 2 if no
file could be read.
"""

import argparse
import itertools
from collections.abc import Iterable
from typing import Any

from dgjax.cli import options
from dgjax.errors import ConfigError, DataError
from dgjax.runtime.console import log, print_csv, printable

MARKS = ("unfamiliar", "abstain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="IMAGE_OR_FOLDER")
    options.add_model(parser)
    options.add_context(parser)
    options.add_max_error(parser)
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="list the K most probable classes")
    parser.add_argument("--csv", action="store_true", help="print CSV")


def run(args: argparse.Namespace) -> tuple[Any, str]:
    if args.csv and args.json:
        raise ConfigError("Choose one of --csv and --json.")
    from dgjax.inference.prediction import predictions

    def skip(path: str, error: DataError) -> None:
        log.warning("%s", error)
        args.status = 1

    rows = predictions(
        options.load_model(args),
        args.paths,
        top_k=args.top_k,
        context=args.context,
        on_error=skip,
        max_error=args.max_error,
    )
    if (first := next(rows, None)) is None:
        raise DataError("No image could be read. Give image files, or folders that hold some.")
    every = itertools.chain([first], rows)
    if args.json:
        return list(every), ""
    if args.csv:
        print_csv(map(_columns, every))
    else:
        _print_text(every)
    return None, ""


def _print_text(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        print(
            printable(row["path"]),
            *(f"{printable(each['label'])} {each['probability']:.3f}" for each in row.get("top", [row])),
            *(mark for mark in MARKS if row.get(mark)),
            sep="\t",
        )


def _columns(row: dict[str, Any]) -> dict[str, Any]:
    cells = {"path": row["path"]}
    for rank, each in enumerate(row.get("top", [row]), 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells |= {f"label{suffix}": each["label"], f"probability{suffix}": each["probability"]}
    return cells | {mark: int(row[mark]) if mark in row else "" for mark in MARKS}
