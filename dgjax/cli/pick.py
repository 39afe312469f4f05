"""Chooses images of a new site to label, and writes a table to fill in and a sheet of their pictures.

  dgjax pick --model=DIR new_site/ --count=60 --out=labels.csv
  dgjax pick --model=DIR new_site/ labels.csv --count=40 --out=more.csv   # none that has a label already

Fill in the `label` column, and give the tables to `dgjax adapt`.
"""

import argparse
import shlex
from typing import Any

from dgjax.cli import options
from dgjax.runtime.console import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="NEW_SITE", help="a folder of images")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="the labels that you have already")
    options.add_model(parser)
    parser.add_argument("--count", type=int, default=60, metavar="N", help="images to choose (default: 60)")
    parser.add_argument("--out", required=True, metavar="FILE.csv", help="the sheet goes to FILE.png")
    parser.add_argument("--seed", type=int, default=0, help="seeds the choice (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="let --out replace another kind of file")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.runtime.words import count, listed
    from dgjax.site.picking import pick, sheet_of

    model = options.load_model(args)
    rows = pick(
        model,
        args.path,
        args.count,
        out=args.out,
        labelled=args.tables,
        seed=args.seed,
        overwrite=args.overwrite,
        **options.reading_options(args),
    )
    sheet = sheet_of(args.out)
    command = ["dgjax", "adapt", f"--model={args.model}", args.path, *args.tables, args.out]
    command += options.reading_flags(args)
    lines = [
        f"Picked {count(len(rows), 'image')}. Their pictures are in {sheet}.",
        f"In {args.out}, fill in the label column from the top, with {listed(model.spec.classes, 12)}. Then:",
        f"  {shlex.join(command)} --out=site_model",
    ]
    return {"table": args.out, "sheet": sheet, "picked": rows}, "\n".join(map(printable, lines))
