"""Writes a saved model as a `jax.export` function that runs without dgjax, on CPU, GPU or TPU.

  dgjax export --model=DIR --out=model.jax

It takes any number of uint8 RGB images and returns probabilities. model.jax.json lists the classes,
and model.jax.safetensors holds the weights on their own.
"""

import argparse
from typing import Any

from dgjax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="the function's file; others go beside it"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files that are there already")


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.inference.exporting import export

    model = options.load_model(args)
    files, size = export(model, args.out, overwrite=args.overwrite), model.spec.image_size
    arguments = "images, context" if model.spec.head.adapts else "images"
    lines = [
        *(f"{role + ':':<12} {path}" for role, path in files.items()),
        f"\nWith uint8 RGB images [batch, {size}, {size}, 3], this gives probabilities:",
        f"  jax.export.deserialize(bytearray(open({args.out!r}, 'rb').read())).call({arguments})",
    ]
    return files, "\n".join(lines)
