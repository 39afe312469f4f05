"""Turns a classifier from timm, torchvision or transformers into a model's folder.

  dgjax import finetuned.pth --backbone=resnet50 --classes=cat,dog --image-size=224 --out=my_model
  dgjax import transformers_folder --out=my_model

A folder or a hub id brings its own architecture, classes and preprocessing. Bare weights do not say how
images were prepared, so test them on a few labelled images with --check.
"""

import argparse
import inspect
from typing import Any

from dgjax.cli import options


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give numbers, as in 0.5,0.5,0.5, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="safetensors, a checkpoint, a folder or a hub id")
    parser.add_argument(
        "--backbone", metavar="NAME", help="such as resnet34, vit_base_patch16_224 or a hub id"
    )
    parser.add_argument(
        "--classes", metavar="A,B,…", help="in the order of the outputs; for one output, NEGATIVE,POSITIVE"
    )
    parser.add_argument("--image-size", type=int, metavar="N", help="the side of its square input")
    parser.add_argument("--resize", metavar="MODE", help="squash, crop, or such as crop:0.875:bicubic")
    for name in ("mean", "std"):
        parser.add_argument(
            f"--{name}", type=_numbers, metavar="R,G,B", help="of its normalisation, or one number"
        )
    parser.add_argument("--pixel-range", metavar="LOW,HIGH", help="black and white, above 8 bits")
    parser.add_argument(
        "--network", metavar="NAME", help="which of a checkpoint's networks, such as model_ema"
    )
    parser.add_argument("--head", metavar="NAME", help="which linear layer gives the classes, if in doubt")
    parser.add_argument("--activation", metavar="NAME", help="after the head's hidden layers, if not relu")
    parser.add_argument("--check", metavar="PATH", help="a few labelled images: stop if it scores as chance")
    options.add_reading(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the model's folder")
    parser.add_argument("--overwrite", action="store_true", help="replace what is there, but never an input")


def _check_out(args: argparse.Namespace) -> None:
    """Before the slow work. Whether a model that is there is this very one shows only when it is saved."""
    from dgjax.model import saving
    from dgjax.runtime import storage
    from dgjax.weights import sources

    source, _ = sources.split(args.weights)
    inputs = sources.weight_files(source) if sources.kind(source) in ("file", "folder") else []
    out = storage.resolve(args.out)
    saving.check_free(out, inputs=inputs, overwrite=args.overwrite or saving.holds_a_model(out))


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.inference.importing import import_model
    from dgjax.model.saving import save
    from dgjax.nets.backbones import get_backbone
    from dgjax.runtime.words import count, listed

    _check_out(args)
    own = {
        name: value
        for name, value in vars(args).items()
        if name in inspect.signature(import_model).parameters
    }
    model = import_model(**own, **options.reading_options(args))
    save(model, args.out, overwrite=args.overwrite)
    spec = model.spec
    backbone = get_backbone(spec.backbone)
    value = {name: getattr(spec, name) for name in ("backbone", "classes", "image_size", "resize")}
    value |= {"mean": backbone.mean, "std": backbone.std, "left_out": model.card["left_out"]}
    lines = [
        f"{spec.backbone}, with {len(spec.classes)} classes: {listed([*map(repr, spec.classes)])}",
        f"Input: {spec.image_size} px, {spec.resize}, mean {backbone.mean}, std {backbone.std}",
    ]
    if args.check:
        check = value["check"] = model.card["check"]
        lines.append(
            f"Check: accuracy {check['accuracy']:.1%} on {count(check['images'], 'image')}, balanced "
            f"{check['balanced_accuracy']:.1%}; chance is {check['chance']:.1%}. If PyTorch scores more, "
            "its input is prepared in another way."
        )
    lines += ["Its sources are unknown, so dgjax cannot tell which images it has seen.", f"Model: {args.out}"]
    return {"model": args.out, **value}, "\n".join(lines)
