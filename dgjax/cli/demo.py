"""Trains ERM, DISPEL and LRDG on digits in four styles, compares them, and draws what each does.

It downloads nothing. Each row is a run of configs/demo.py, which takes more options.
"""

import argparse
import os
from typing import Any

from dgjax.cli import process
from dgjax.runtime.console import table

NO_PENALTIES = {"algorithm.lambda2": 0, "algorithm.lambda3": 0}
# The algorithm, its other settings, and the figure to draw.
ROWS = {
    "ERM": ("erm", {}, None),
    "DISPEL": ("dispel", {}, "masks"),
    "LRDG": ("lrdg", {}, "mapped"),
    "LRDG without its penalties": ("lrdg", NO_PENALTIES, None),
}
MEANING = """DISPEL passes on what its generator knows. Here that has seen other digits in random styles,
which stands in for ImageNet. The last row keeps LRDG's U-Net and drops its two penalties,
so the gap between the last two rows is what those earn. This is a toy task, and seeds differ widely."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", default="runs", help="where stages and results are kept (default: runs)")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")


def run(args: argparse.Namespace) -> tuple[Any, str]:
    # Networks this small run no faster for the compiler's later passes, which take a fifth of the demo.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
    from dgjax import analyze, load
    from dgjax.config import load_config
    from dgjax.experiments import run as experiment

    process.keep_compilations()
    rows = {}
    figures = []
    for name, (algorithm, settings, figure) in ROWS.items():
        config = load_config(f"configs/demo.py:algorithm={algorithm}", settings | {"seed": args.seed})
        data = config.data()
        result = experiment.run(config.algorithm(), data, args.workdir)
        rows[name] = {key: result[key] for key in ("validation_accuracy", "accuracy", "model")}
        if figure:
            figures.append(f"{analyze(load(result['model']), data, only=figure)['folder']}/{figure}.png")
    lines = [
        [name, f"{row['validation_accuracy']:.1%}", f"{row['accuracy']:.1%}"] for name, row in rows.items()
    ]
    header = ["", "source validation", f"unseen {result['target']} ({result['images']} images)"]
    text = [table([header, *lines]), MEANING, "\n".join(["DISPEL's masks and LRDG's images:", *figures])]
    return {"rows": rows, "figures": figures}, "\n\n".join(text)
