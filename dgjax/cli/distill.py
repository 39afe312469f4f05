"""Trains a small, quick model that answers as a saved model does on your images. It needs no labels.

  dgjax distill --model=DIR site_images/ --out=SMALL
  dgjax distill --model=DIR site_images/ --labels=labels.csv --out=SMALL

A fifth of the images are held out. A student that agrees poorly with its teacher on those is not written.
"""

import argparse
import pathlib
from typing import Any

from dgjax.cli import options

SETTINGS = ("backbone", "image_size", "steps", "min_agreement", "seed", "workdir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="IMAGES", help="folders or files, with or without labels")
    options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the student's folder")
    parser.add_argument("--labels", action="append", metavar="TABLE", help="labels for some of the images")
    parser.add_argument("--backbone", metavar="NAME", help="default: one that is ten times as quick")
    parser.add_argument("--image-size", type=int, metavar="N", help="default: chosen with the backbone")
    parser.add_argument("--steps", type=int, metavar="N", help="default: 200, and more for more images")
    parser.add_argument("--min-agreement", type=float, default=0.8, metavar="SHARE", help="default: 0.8")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--workdir", metavar="DIR", help="keep the run there, so that it can be resumed")
    parser.add_argument("--overwrite", action="store_true", help="replace another model in --out")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.distilling.distill import distill
    from dgjax.model import saving
    from dgjax.runtime import storage

    teacher = options.load_model(args)
    out = storage.resolve(args.out)
    tables = [pathlib.Path(table) for table in args.labels or ()]
    inputs = [*(f"{teacher.path}/{name}" for name in saving.FILES), *args.paths, *tables]
    saving.check_free(out, inputs=inputs, overwrite=args.overwrite)
    student = distill(
        teacher,
        args.paths if len(args.paths) > 1 else args.paths[0],
        tables or None,
        **{name: getattr(args, name) for name in SETTINGS},
        **options.reading_options(args),
    )
    saving.save(student, out, overwrite=args.overwrite)
    about, spec = student.card["distilled"], student.spec
    lines = [
        f"The student is {spec.backbone} at {spec.image_size} px, and {about['speedup']:.1f} times as quick "
        "as its teacher here.",
        f"It agrees with it on {about['agreement']:.0%} ({about['low']:.0%} to {about['high']:.0%}) of "
        f"{about['held_out']:,} images that it did not train on.",
        "The teacher's accuracy and its threshold for abstaining do not carry over. To measure the student, "
        "label some other images with `dgjax pick`, and run `dgjax adapt`.",
        f"Model: {out}",
    ]
    return {"model": str(out), "backbone": spec.backbone, "image_size": spec.image_size, **about}, "\n".join(
        lines
    )
