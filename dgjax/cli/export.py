"""Writes a saved model as ONNX, or as a `jax.export` function. Both run without dgjax.

  dgjax export --model=DIR --out=model.onnx
  dgjax export --model=DIR --out=model.onnx --doubt --bits=8 --check-on=photos/
  dgjax export --model=DIR --out=model.onnx --fixed-size      # for TensorRT
  dgjax export --model=DIR --out=model.jax

Each takes a batch of uint8 RGB images and returns probabilities. A JSON file beside it lists the classes.
Prefer ONNX: it resizes images of any size as `predict` does, and JAX loads its format for only six months.
"""

import argparse
from typing import Any

from dgjax.cli import options
from dgjax.runtime.words import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="FILE", help="a name that ends in .onnx or .jax")
    parser.add_argument("--doubt", action="store_true", help="add the outputs `unfamiliar` and `abstain`")
    options.add_max_error(parser)
    parser.add_argument("--bits", type=int, choices=(32, 16, 8), default=32, help="of each stored weight")
    parser.add_argument("--check-on", metavar="PATH", help="images on which to compare it with 32 bits")
    parser.add_argument("--fixed-size", action="store_true", help="take only images of the model's size")
    parser.add_argument("--overwrite", action="store_true", help="replace files that are there already")


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.inference.exporting import description, export

    model = options.load_model(args)
    names = ("doubt", "max_error", "bits", "check_on", "fixed_size", "overwrite")
    files = export(model, args.out, **{name: getattr(args, name) for name in names})
    about = description(files["description"])
    paragraphs = ["\n".join(f"{role + ':':<12} {path}" for role, path in files.items())]
    if "check" in about:
        paragraphs.append(_check(about["check"]))
    return files, "\n\n".join([*paragraphs, _usage(args.out, about)])


def _check(check: dict[str, Any]) -> str:
    images = count(check["images"], "random image" if check["on"] == "noise" else "image")
    return (
        f"Against the full file, on {images}, {count(check['labels_changed'], 'label')} and "
        f"{count(check['marks_changed'], 'mark')} changed, and no probability by more than "
        f"{check['largest_change']:.2g}."
    )


def _usage(out: str, about: dict[str, Any]) -> str:
    inputs = about["inputs"]
    images = inputs["images"]
    sized = "not resized" if "height" in images["shape"] else f"resized by {images['resize']!r}"
    given = f"With uint8 RGB images [{', '.join(map(str, images['shape']))}], {sized}:"
    if about["platforms"] == ["onnx"]:
        feed = ", ".join(f"{name!r}: {name}" for name in inputs)
        outputs = "probabilities, unfamiliar, abstain" if "doubt" in about else "(probabilities,)"
        return f"{given}\n  {outputs} = onnxruntime.InferenceSession({out!r}).run(None, {{{feed}}})"
    call = f"jax.export.deserialize(bytearray(open({out!r}, 'rb').read())).call({', '.join(inputs)})"
    return (
        f"{given}\n  probabilities = {call}\n"
        "JAX loads this format for only six months of its releases. To keep a model, export it as .onnx."
    )
