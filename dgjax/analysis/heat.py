"""Heat maps by gradient times activation, as in HiResCAM (Draelos and Carin, 2020).

A position scores by how much more it favours the answer than the median position does. So an image whose
evidence is spread evenly, such as a forest, gets no hot spot.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from jax import Array
from PIL import Image
from scipy import ndimage

from dgjax.model import Inputs, Model, cut_name
from dgjax.nets import ops

CELLS = 28  # along a side of a map
LEAST_POSITIONS = 7 * 7
BLUR = 2  # cells
SPOT = 1 / 25  # the share of the image that a score stands for
NOISE = 0.15  # what uniform textures reach, and is not drawn


def heat_map(
    model: Model, image: np.ndarray, answer: int, rival: int, constants: Mapping[str, Any]
) -> np.ndarray:
    """What each position adds to the log odds of `answer` against `rival`. `image` is as the model sees it.

    A value of 1 is a spot that is worth half of those log odds, and at least 1.
    """
    given = {"image": image / np.float32(255), **constants}
    inputs = {name: np.asarray(each)[None] for name, each in given.items()}
    with ops.stock():
        odds, activations, gradients = jax.device_get(_gradients(model, inputs, answer, rival))
    total = sum(map(_contributions, jax.tree.leaves(activations), jax.tree.leaves(gradients)))
    blurred = ndimage.gaussian_filter(np.nan_to_num(total), BLUR, mode="constant")
    return blurred * SPOT / max(1, abs(odds) / 2)


# A page shows a few images, so compiling takes longer than running: hence no optimisation.
@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def _gradients(model: Model, inputs: dict[str, Array], answer: Array, rival: Array) -> Any:
    """The log odds, and the activations in each encoder with their gradients."""
    encoders = {"encoder": model.members} | (
        {"partner": model.partner().members} if model.spec.partner else {}
    )
    activations = {
        part: [_activations(each, inputs["image"]) for each in encoders[part]] for part in encoders
    }

    def log_odds(activations: dict[str, list[Inputs]]) -> Array:
        finished = {}
        for part, members in encoders.items():
            features = [each.tower("encoder", x) for each, x in zip(members, activations[part], strict=True)]
            finished[cut_name(part, model.spec.depths[part])] = jnp.concatenate(features, -1)
        (logits,) = model(inputs | finished).logits
        return logits[answer] - logits[rival]

    odds, gradients = jax.value_and_grad(log_odds)(activations)
    return odds, activations, gradients


def _activations(member: Model, image: Array) -> Inputs:
    """Those before the last two blocks, or earlier ones if they are too coarse.

    A user's backbone and an encoder with branches cannot be cut, so theirs are the pixels.
    """
    size = member.spec.image_size
    pixels = {"image": jax.image.resize(image, (1, size, size, 3), "bilinear")}  # a partner has its own size
    depth = 0 if member.spec.branches else member.spec.depths["encoder"]
    for cut in range(depth - 2, 0, -1):
        x = member.tower("encoder", pixels, cut)
        if math.prod(x.shape[1:-1]) >= LEAST_POSITIONS or cut == 1:
            return {cut_name("encoder", cut): x}
    return pixels


def _contributions(activations: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """`[CELLS, CELLS]`, scaled to the whole image's area. A class token comes first, and is left out."""
    x, slopes = (each.reshape(-1, each.shape[-1]) for each in (activations, gradients))
    side = math.isqrt(len(x))
    x, slopes = x[-(side**2) :], slopes[-(side**2) :]
    scores = ((x - np.median(x, 0)) * slopes).sum(1).reshape(side, side) * side**2
    return np.asarray(Image.fromarray(scores).resize((CELLS, CELLS), Image.Resampling.BOX))


def overlay(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """The picture in grey, and red where it speaks for the answer. A map that stays below 1 is paler."""
    scaled = np.interp(heat / max(heat.max(), 1), [NOISE, 1], [0, 1]).astype(np.float32)
    strength = np.asarray(Image.fromarray(scaled).resize(picture.size, Image.Resampling.BICUBIC)).clip(0, 1)
    colours = matplotlib.colormaps["autumn_r"](strength, bytes=True)[..., :3]
    opacity = Image.fromarray((180 * strength).astype(np.uint8))
    return Image.composite(Image.fromarray(colours), picture.convert("L").convert("RGB"), opacity)
