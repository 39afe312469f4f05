"""Turns a classifier from timm, torchvision or transformers into a model's folder.

  dgjax import finetuned.pth --backbone=resnet50 --classes=cat,dog --image-size=224 --out=my_model
  dgjax import transformers_folder --out=my_model

A folder or a hub id brings its own architecture, classes and preprocessing.
"""

import argparse
from typing import Any


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give three numbers, as in 0.5,0.5,0.5, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="WEIGHTS", help="safetensors, a state dict, a folder or a hub id")
    parser.add_argument(
        "--backbone", metavar="NAME", help="such as resnet34, vit_base_patch16_224 or a hub id"
    )
    parser.add_argument("--classes", metavar="A,B,…", help="in the order of the outputs")
    parser.add_argument("--image-size", type=int, metavar="N", help="the side of its square input")
    parser.add_argument("--resize", metavar="MODE", help="squash, crop, or such as crop:0.875:bicubic")
    for name in ("mean", "std"):
        parser.add_argument(f"--{name}", type=_numbers, metavar="R,G,B", help="of its normalisation")
    parser.add_argument("--pixel-range", metavar="LOW,HIGH", help="black and white, above 8 bits")
    parser.add_argument("--out", required=True, metavar="DIR", help="the model's folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is there already")


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.inference.importing import import_model
    from dgjax.model.saving import save
    from dgjax.nets.backbones import get_backbone
    from dgjax.runtime.words import listed

    names = ("backbone", "classes", "image_size", "resize", "mean", "std", "pixel_range")
    model = import_model(args.weights, **{name: getattr(args, name) for name in names})
    save(model, args.out, overwrite=args.overwrite)
    spec, backbone = model.spec, get_backbone(model.spec.backbone)
    value = {name: getattr(spec, name) for name in ("backbone", "classes", "image_size", "resize")}
    lines = [
        f"{spec.backbone}, with {len(spec.classes)} classes: {listed([*map(repr, spec.classes)])}",
        f"Input: {spec.image_size} px, {spec.resize}, mean {backbone.mean}, std {backbone.std}",
        "Its sources are unknown, so dgjax cannot tell which images it has seen.",
        f"Model: {args.out}",
    ]
    return {"model": args.out, **value, "mean": backbone.mean, "std": backbone.std}, "\n".join(lines)
