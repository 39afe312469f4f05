"""Draws a saved model's features, masks, mapped images and mistakes, and writes the numbers behind them.

dgjax analyze --model=DIR PACS
dgjax analyze --model=LRDG_DIR --baseline=ERM_DIR PACS --only=source_distance,target_distance

Domains at PATH that the model was not trained on are the targets. The analyses are class_accuracy,
confusion, tsne, tsne_target, masks, masked_share, mapped, source_distance and target_distance.
"""

import argparse
from typing import Any

from dgjax.cli import options


def _count(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a whole number or all, not {text!r}")
    return None if text == "all" else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="labelled images of one or more domains, in any layout, or demo")
    options.add_model(parser)
    parser.add_argument(
        "--baseline",
        metavar="DIR",
        help="a model to compare with (default for a masked model: itself, unmasked)",
    )
    parser.add_argument("--out", metavar="DIR", help="default: MODEL-analysis, beside the model's folder")
    parser.add_argument("--only", metavar="NAME,…", help="the analyses to run (default: all that apply)")
    parser.add_argument(
        "--images-per-domain", type=_count, default=400, metavar="N", help="a number, or all (default: 400)"
    )
    parser.add_argument("--seed", type=int, default=0, help="seeds the sample and t-SNE (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace other files with a figure's name")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.analysis.run import RECORD, analyze, check_options
    from dgjax.model.saving import load

    model = options.load_model(args)
    chosen: dict[str, Any] = dict(
        baseline=None if args.baseline is None else load(args.baseline),
        out=args.out,
        only=args.only,
        images_per_domain=args.images_per_domain,
        seed=args.seed,
        overwrite=args.overwrite,
    )
    check_options(model, **chosen)  # before the images are indexed, which can take minutes
    record = analyze(model, options.load_labelled(args, model), **chosen)
    results = record["results"]
    lines = {name + ("*" if each["uses_target"] else ""): each["summary"] for name, each in results.items()}
    lines |= {name: f"skipped: {reason}" for name, reason in record["skipped"].items()}
    text = "".join(f"{name:<17} {line}\n" for name, line in lines.items())
    if any(each["uses_target"] for each in results.values()):
        text += "* uses the target. Do not choose a model or a setting by it.\n"
    return record, f"{text}Figures and {RECORD} are in {record['folder']}"
