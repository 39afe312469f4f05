"""Measures a saved model at a new site, and writes a model for that site.

  dgjax adapt --model=DIR new_site/ labels.csv --out=NEW   # the table from `dgjax pick`, filled in
  dgjax adapt --model=DIR few_labelled/ --out=NEW          # a few images in each <class>/ folder
  dgjax adapt --model=DIR new_site/ --out=NEW              # unlabelled images become familiar
  dgjax adapt --model=DIR new_site/ labels.csv --recall=malignant=0.95 --out=NEW

The original stays as it is. The new model has used the target, and its card says so.
"""

import argparse
import pathlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dgjax.cli import options
from dgjax.errors import ConfigError, StorageError
from dgjax.runtime.console import printable
from dgjax.runtime.words import listed

if TYPE_CHECKING:
    from dgjax.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="NEW_SITE", help="a folder of images, or any labelled layout")
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="labels for some images of that folder")
    options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the new model's folder")
    parser.add_argument(
        "--method",
        default="auto",
        help="auto is labels if there are any, and otherwise unlabelled, which changes no prediction; "
        "shift, prototypes and batch_norm change weights without labels, and can do harm",
    )
    parser.add_argument(
        "--recall", action="append", metavar="CLASS=SHARE", help="the share of a class to find"
    )
    parser.add_argument(
        "--new-classes",
        default="",
        metavar="A,B",
        help="labels to add as classes, though they look like typos",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an adapted model in --out")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.model import saving
    from dgjax.runtime import storage
    from dgjax.site.adapting import adapt

    if len(args.recall or ()) > 1:
        raise ConfigError("A model has one threshold. Give --recall for one class.")
    model = options.load_model(args)
    out = storage.resolve(args.out)
    inputs = [f"{model.path}/{name}" for name in saving.FILES] + [args.path, *args.tables]
    if args.lists:
        inputs.append(args.lists)
    saving.check_free(out, inputs=inputs, overwrite=args.overwrite)
    if saving.holds_a_model(out) and "adapted" not in saving.load_card(out):
        raise StorageError(f"{out} holds a model that was not adapted. Choose a new folder for --out.")

    new = adapt(
        model,
        args.path,
        [pathlib.Path(table) for table in args.tables] or None,
        method=args.method,
        recall=args.recall and args.recall[0],
        new_classes=[name.strip() for name in args.new_classes.split(",") if name.strip()],
        **options.reading_options(args),
    )
    saving.save(new, out, overwrite=args.overwrite)

    about = new.card["adapted"]
    uses = new.card["uses_target"]
    result = {"model": str(out), **about, "uses_target": uses}
    images = about["images"] + about.get("other_images", 0)
    lines = [f"Predictions changed: {about['changed']:,} of these {images:,}."]
    if about["method"] == "labels":
        result["expected"] = new.card["expected"]
        lines = [*_measurement(new), *lines]
    elif about["method"] == "unlabelled":
        lines.append(
            "The model kept its weights, and only learnt that such images are familiar. To measure and "
            "improve its accuracy here, label a few dozen images: see `dgjax pick`."
        )
    lines += [f"This model uses the target: {uses}. Score it on other images.", f"Model: {out}"]
    return result, "\n".join(map(printable, lines))


def _measurement(model: "Model") -> Iterator[str]:
    from dgjax.inference import doubt
    from dgjax.model.card import estimate_sentences
    from dgjax.model.reference import MAX_ERROR

    card = model.card
    about = card["adapted"]
    yield from estimate_sentences(card)
    if about["added_classes"]:
        yield f"Added as classes: {listed(about['added_classes'], 20)}."
    if about["refitted"]:
        yield "The head was fitted again, and its accuracy is cross-validated."
    else:
        yield "Fitting the head again did not clearly help, so it was only recalibrated."
    if about["labels_needed"] and not card["expected"]["skipped"]:
        shared = round(card["expected"]["effective_images"]) < about["images"]
        each = ", each of another patient or picture," if shared else ""
        yield f"About {about['labels_needed']:,} more labels{each} would measure the accuracy to ±5 points."
    if why := doubt.why_it_never_answers(model, None):
        yield why
    elif about["coverage"] is not None:
        yield f"At an error rate of {MAX_ERROR:.0%}, it answers {about['coverage']:.0%} of new images."
