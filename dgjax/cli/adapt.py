"""Writes a new model for a new site, from a saved model and some images of that site.

  dgjax adapt --model=DIR few_labelled/ --out=NEW   # a few images in each <class>/ folder
  dgjax adapt --model=DIR new_site/ --out=NEW       # unlabelled images become familiar

The original stays as it is. The new model has used the target, and its card says so.
"""

import argparse
import contextlib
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
        help="auto is labels if there are any, and otherwise unlabelled, which changes no prediction; "
        "shift, prototypes and batch_norm change weights without labels, and can do harm",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an adapted model in --out")
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out files that cannot be read")
    options.add_tables(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.model import saving
    from dgjax.runtime import storage
    from dgjax.site.adapting import adapt

    model = options.load_model(args)
    out = storage.resolve(args.out)
    inputs = [f"{model.path}/{name}" for name in saving.FILES] + [args.path]
    if args.lists:
        inputs.append(args.lists)
    saving.check_free(out, inputs=inputs, overwrite=args.overwrite)
    if saving.holds_a_model(out) and "adapted" not in saving.load_card(out):
        raise StorageError(f"{out} holds a model that was not adapted. Choose a new folder for --out.")

    tables = options.table_options(args) | {"lists": args.lists}
    new = adapt(model, args.path, method=args.method, skip_unreadable=args.skip_unreadable, **tables)
    with contextlib.nullcontext() if args.overwrite else saving.claiming(out):
        saving.save(new, out, overwrite=True)

    about = new.card["adapted"]
    uses = new.card["uses_target"]
    lines = [f"Predictions changed: {about['changed']:,} of these {about['images']:,}."]
    if about["method"] == "unlabelled":
        familiar = ", and only learnt that such images are familiar" if new.reference else ""
        lines.append(
            f"The model kept its weights{familiar}. To make it more accurate here, give about five labelled "
            "images of each class."
        )
    lines += [f"This model uses the target: {uses}. Score it on other images.", f"Model: {out}"]
    return {"model": str(out), **about, "uses_target": uses}, "\n".join(lines)
