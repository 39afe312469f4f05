"""Heat maps by occlusion (Zeiler and Fergus, 2014): cover a part, and see what the answer loses.

It runs the whole model forwards and looks at nothing inside, so every backbone, mask, mapper and ensemble is
treated alike.
"""

from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from PIL import Image

from dgjax.inference import passes
from dgjax.model import Model
from dgjax.nets.backbones import get_backbone

CELLS = 8  # a side. Each costs one pass
TRANSFORMER_CELLS = 5  # since a pass takes ten times as long
MARGIN = 0.25  # a cover reaches this share of a cell past it, so that evidence on a border is not missed
FAINT = 1.0  # a map whose largest loss of log odds is below this is drawn paler


def heat_map(
    model: Model, image: np.ndarray, answer: int, rival: int, constants: Mapping[str, Any]
) -> np.ndarray:
    """For each cell of a grid, how far the log odds of `answer` against `rival` fall when it is covered.

    `image` is uint8, as the model sees it. The cover has the image's median colour, which is usually that of
    its background.
    """
    cells = TRANSFORMER_CELLS if get_backbone(model.spec.backbone).patch > 1 else CELLS
    colour = np.median(image, (0, 1))

    def span(cell: int) -> slice:
        ends = np.array([cell - MARGIN, cell + 1 + MARGIN]) * len(image) / cells
        return slice(*ends.round().clip(0).astype(int))

    def example(number: int) -> dict[str, np.ndarray]:
        covered = image.copy()
        if number < cells**2:  # the last is the image itself
            row, column = divmod(number, cells)
            covered[span(row), span(column)] = colour
        return {"image": covered}

    batches = passes.batched(
        passes.outputs, model, example, cells**2 + 1, passes.batch_size(model), constants
    )
    logits = np.concatenate([batch["logits"] for batch in batches])
    odds = logits[:, answer] - logits[:, rival]
    return np.nan_to_num(odds[-1] - odds[:-1]).reshape(cells, cells)


def overlay(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """The picture in grey, and red where it speaks for the answer."""
    scaled = (heat / max(heat.max(), FAINT)).clip(0).astype(np.float32)
    strength = np.asarray(Image.fromarray(scaled).resize(picture.size, Image.Resampling.BICUBIC)).clip(0, 1)
    colours = matplotlib.colormaps["autumn_r"](strength, bytes=True)[..., :3]
    opacity = Image.fromarray((180 * strength).astype(np.uint8))
    return Image.composite(Image.fromarray(colours), picture.convert("L").convert("RGB"), opacity)
