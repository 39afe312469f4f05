"""Tests whether a site has changed since the model was measured there. It needs no labels.

  dgjax monitor --model=DIR week1/ week2/ week3/ --out=drift.html
  dgjax monitor --model=DIR images.csv --batch-column=week

Each folder is a batch, and 40 images are enough for one. The exit status is 3 if any batch has drifted.
"""

import argparse
from typing import Any

from dgjax.cli import options
from dgjax.runtime.console import printable, table

DRIFTED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="BATCH", help="a folder of images, or a table of them")
    options.add_model(parser)
    parser.add_argument("--batch-column", default="", metavar="NAME", help="in a table (default: batch)")
    parser.add_argument("--out", metavar="FILE.html", help="write a page with plots and unfamiliar images")
    parser.add_argument("--pictures", type=int, default=12, metavar="N", help="on the page (default: 12)")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not such a page")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.site.monitoring import watch

    if args.out is not None:
        from dgjax.analysis.page import writing

        writing.check_out(
            "monitor", args.out, [args.model], [*args.paths, args.lists], args.overwrite, args.pictures
        )
    model = options.load_model(args)
    batches = watch(model, args.paths, args.batch_column, options.reading_options(args))
    if args.out is not None:
        writing.write_monitoring(model, batches, args.out, args.pictures)
    rows = [batch.row for batch in batches]
    args.status = DRIFTED if any(row["drift"] for row in rows) else 0

    shares = [name for name in ("confidence", "unfamiliar", "abstain") if name in rows[0]]
    cells = [[row["batch"], f"{row['images']:,}", *(f"{row[name]:.0%}" for name in shares)] for row in rows]
    header, *lines = table([["batch", "images", *shares], *cells]).splitlines()
    words = (printable(f"{'DRIFT. ' * row['drift']}{row['finding']} {row['advice']}".strip()) for row in rows)
    return rows, "\n".join([header, *map("  ".join, zip(lines, words, strict=True))])
