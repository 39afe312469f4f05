"""Small data, networks and commands that many tests share. It also serves as a `--plugin`."""

import os
import pathlib
import re
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
from PIL import Image

from dgjax import register_backbone

ROOT = pathlib.Path(__file__).parent.parent
CLASSES = ("bars", "checks", "stripes")


class Tiny(nn.Module):
    """One convolution with batch norm: it compiles in a fraction of the time of the demo's network."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(8, (3, 3), use_bias=False, dtype=x.dtype, name="conv")(x)
        x = nn.BatchNorm(not train, momentum=0.8, name="norm")(x)
        return nn.relu(x).mean((1, 2))


register_backbone("tiny", Tiny)
QUICK = dict(backbone="tiny", steps=20, batch_size=8, lr=0.03, eval_every=10, augmentation="none")


def write_folder(root, domains="abcd", per_class=10, seed=0):
    """Three textures, tinted differently in each domain, as <domain>/<class>/<n>.png."""
    rng = np.random.default_rng(seed)
    y, x = np.indices((12, 12)) // 2
    for domain in domains:
        tint = np.random.default_rng(ord(domain)).uniform(0.6, 1, 3)
        for name, texture in zip(CLASSES, (x % 2, (x + y) % 2, y % 2), strict=True):
            (root / domain / name).mkdir(parents=True, exist_ok=True)
            for n in range(per_class):
                pixels = np.clip(texture[..., None] * tint + rng.normal(0, 0.1, (12, 12, 3)), 0, 1)
                Image.fromarray((255 * pixels).astype(np.uint8)).save(root / domain / name / f"{n}.png")
    return root


def python(*arguments, **environment):
    """Runs Python in a fresh process, from the repository's root."""
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)


def assert_identical(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    jax.tree.map(np.testing.assert_array_equal, first, second)


def rounded_products(stablehlo):
    """The float32 convolutions and matrix products that an accelerator may compute with fewer bits."""
    lines = (line for line in stablehlo.splitlines() if re.search(r"stablehlo\.(convolution|dot)", line))
    return [line for line in lines if re.search(r": \(tensor<\S*f32>", line) and "HIGHEST" not in line]


def differ(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return any(not np.array_equal(a, b) for a, b in pairs)
