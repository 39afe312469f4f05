"""Labels images with a saved model, printing as it goes.

  dgjax predict --model=DIR dog.jpg photos/
  dgjax predict --model=DIR --top-k=3 --csv photos/ > predictions.csv
  dgjax predict --model=DIR --by-group=malignant slides/

An image is marked "unfamiliar" if it is far from all training images, and "abstain" if the model is unsure.
The CSV always has both columns, which are blank if the model cannot judge.
A file that cannot be read is named on stderr and the rest go on. The exit status is then 1, or 2 if no
file could be read.
"""

import argparse
import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from dgjax.cli import options
from dgjax.errors import ConfigError, DataError
from dgjax.runtime.console import log, print_csv, printable
from dgjax.runtime.words import count, listed

if TYPE_CHECKING:
    from dgjax.model import Model

MARKS = ("unfamiliar", "abstain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="IMAGE_OR_FOLDER")
    options.add_model(parser)
    options.add_context(parser)
    options.add_max_error(parser)
    parser.add_argument("--top-k", type=int, default=1, metavar="K", help="list the K most probable classes")
    parser.add_argument(
        "--probabilities", action="store_true", help="give each class's, as a column in --csv"
    )
    add_by_group(parser)
    parser.add_argument("--csv", action="store_true", help="print CSV")
    options.add_reading(parser)


def add_by_group(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by-group",
        nargs="?",
        default=False,
        type=lambda name: name or True,
        metavar="CLASS",
        help="answer for each patient, slide or clip, by its mean probabilities; "
        "--by-group=CLASS takes its image that is highest for that class",
    )


def split_overrides(argv: list[str]) -> tuple[list[str], dict[str, Any]]:
    """A bare `--by-group` must not take the path after it for a class."""
    return ["--by-group=" if word == "--by-group" else word for word in argv], {}


def run(args: argparse.Namespace) -> tuple[Any, str]:
    if args.csv and args.json:
        raise ConfigError("Choose one of --csv and --json.")
    from dgjax.inference.answers import Asked
    from dgjax.inference.prediction import predictions

    def skip(path: str, error: DataError) -> None:
        log.warning("%s", error)
        args.status = 1

    model = options.load_model(args)
    asked = Asked(args.top_k, args.max_error, args.probabilities, args.by_group)
    rows = predictions(model, args.paths, asked, args.context, skip, options.reading_options(args))
    if (first := next(rows, None)) is None:
        raise DataError("No image could be read. Give image files, or folders that hold some.")
    every = _summarised(model, itertools.chain([first], rows), "group" if args.by_group else "image")
    if args.json:
        return list(every), ""
    if args.csv:
        print_csv(map(_columns, every))
    else:
        _print_text(every)
    return None, ""


def _summarised(model: "Model", rows: Iterable[dict[str, Any]], unit: str) -> Iterator[dict[str, Any]]:
    """Passes the rows on, and then logs one line about them all."""
    from dgjax.inference.doubt import site_labels

    labels: collections.Counter[str] = collections.Counter()
    marks: collections.Counter[str] = collections.Counter()
    for row in rows:
        labels[row["label"]] += 1
        marks.update({mark: int(row[mark]) for mark in MARKS if mark in row})
        yield row
    commonest = listed((f"{name} ({number:,})" for name, number in labels.most_common()), 5)
    marked = "".join(f" Marked {mark}: {number:,}." for mark, number in marks.items())
    unmeasured = "" if site_labels(model) else " The error rate here is unknown until some are labelled."
    log.info("%s: %s.%s%s", count(labels.total(), unit), printable(commonest), marked, unmeasured)


def _print_text(rows: Iterable[dict[str, Any]]) -> None:
    for row in rows:
        answers = [(each["label"], each["probability"]) for each in row.get("top", [row])]
        answers += [("calibrated", row["calibrated"])] if "calibrated" in row else []
        answers += [(f"p({name})", share) for name, share in row.get("probabilities", {}).items()]
        print(
            printable(row.get("group", row["path"])),
            *(f"{printable(name)} {share:.3f}" for name, share in answers),
            *(mark for mark in MARKS if row.get(mark)),
            sep="\t",
        )


def _columns(row: dict[str, Any]) -> dict[str, Any]:
    cells: dict[str, Any] = {name: row[name] for name in ("group", "images", "path") if name in row}
    for rank, each in enumerate(row.get("top", [row]), 1):
        suffix = f"_{rank}" if rank > 1 else ""
        cells |= {f"label{suffix}": each["label"], f"probability{suffix}": each["probability"]}
    cells |= {mark: int(row[mark]) if mark in row else "" for mark in MARKS}
    if "calibrated" in row:
        cells["calibrated"] = row["calibrated"]
    return cells | {f"p({name})": share for name, share in row.get("probabilities", {}).items()}
