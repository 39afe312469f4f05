"""Writes a new model for a new site, from a saved model and some images of that site.

  dgjax adapt --model=DIR new_site/ --out=NEW       # unlabelled images
  dgjax adapt --model=DIR few_labelled/ --out=NEW   # a few in each <class>/ folder

The original stays as it is. The new model has used the target, and its card says so.
"""

import argparse
from typing import Any

from dgjax.cli import options
from dgjax.errors import StorageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="NEW_SITE", help="a folder of images, or any labelled layout")
    options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the new model's folder")
    parser.add_argument(
        "--method",
        default="auto",
        help="auto uses labels if there are any, and unlabelled ignores them; or name one of shift, "
        "prototypes, batch_norm and labels",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an adapted model in --out")
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out files that cannot be read")
    options.add_tables(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.model import saving
    from dgjax.runtime import storage
    from dgjax.site.adapting import adapt

    model, out = options.load_model(args), storage.resolve(args.out)
    if storage.exists(out / saving.SPEC):
        if "adapted" not in saving.load_card(out):
            raise StorageError(f"{out} holds a model that was not adapted. Choose a new folder for --out.")
        if not args.overwrite:
            raise StorageError(f"{out} holds a model. Choose a new folder, or replace it with --overwrite.")
    tables = options.table_options(args) | {"lists": args.lists}
    new = adapt(model, args.path, method=args.method, skip_unreadable=args.skip_unreadable, **tables)
    saving.save(new, out, overwrite=True)
    about, uses = new.card["adapted"], new.card["uses_target"]
    value = {"model": str(out), "method": about["method"], "images": about["images"], "uses_target": uses}
    return value, f"This model uses the target: {uses}. Score it on other images.\nModel: {out}"
