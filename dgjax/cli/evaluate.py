"""Scores a saved model on labelled images, matching classes by name.

dgjax evaluate --model=DIR PACS/sketch
"""

import argparse
from typing import Any

from dgjax.cli import options
from dgjax.runtime.console import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", help="<class>/<image> or <domain>/<class>/<image> folders, or any other layout"
    )
    options.add_model(parser)
    options.add_context(parser)
    parser.add_argument("--skip-unreadable", action="store_true", help="leave out files that cannot be read")
    options.add_tables(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.inference.evaluation import evaluate

    model = options.load_model(args)
    scores = evaluate(model, options.load_labelled(args, model), context=args.context)
    sources = [name for name in scores["domains"] if name in model.spec.sources]
    named = {
        name + (" (a source)" if name in sources else ""): each for name, each in scores["domains"].items()
    }
    lines = [*named.items(), *([("all", scores)] if len(named) > 1 else [])]
    rows = [[name, f"{each['images']:,}", f"{100 * each['accuracy']:.1f}%"] for name, each in lines]
    caveat = "\nThe model was trained on the sources, so their accuracy says nothing of a new domain."
    return scores | {"sources": sources}, table([["", "images", "accuracy"], *rows]) + caveat * bool(sources)
