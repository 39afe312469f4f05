"""Writes a saved model as ONNX, or as a `jax.export` function. Both run without dgjax.

  dgjax export --model=DIR --out=model.onnx
  dgjax export --model=DIR --out=model.jax

Each takes any number of uint8 RGB images and returns probabilities. A JSON file beside it lists the classes.
"""

import argparse
from typing import Any

from dgjax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="a name that ends in .onnx or .jax")
    parser.add_argument("--overwrite", action="store_true", help="replace files that are there already")


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.inference.exporting import export

    model = options.load_model(args)
    files = export(model, args.out, overwrite=args.overwrite)
    size = model.spec.image_size
    inputs = ["images", "context"] if model.spec.head.adapts else ["images"]
    if args.out.lower().endswith(".onnx"):
        feed = ", ".join(f"{name!r}: {name}" for name in inputs)
        call = f"onnxruntime.InferenceSession({args.out!r}).run(None, {{{feed}}})[0]"
    else:
        call = f"jax.export.deserialize(bytearray(open({args.out!r}, 'rb').read())).call({', '.join(inputs)})"
    lines = [
        *(f"{role + ':':<12} {path}" for role, path in files.items()),
        f"\nWith uint8 RGB images [batch, {size}, {size}, 3], this gives probabilities:\n  {call}",
    ]
    return files, "\n".join(lines)
