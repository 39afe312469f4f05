"""What a finished classifier and the generator's backbone make of images, clean and restyled."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.masks.variants import Rows
from dgjax import inference
from dgjax.data import Images
from dgjax.model import Inputs, Model
from dgjax.training.features import features


def restyle(image: Array) -> Array:
    """Blends an image with a random 3 × 3 convolution of itself: new colours and textures, same shapes.

    The draw is seeded by the pixels, so every network sees the same restyled image.
    """
    seed = jnp.round(255 * image).astype(jnp.int32).sum()
    kernel_key, blend_key = jax.random.split(jax.random.key(seed))
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge")[None]
    kernel, layout = jax.random.normal(kernel_key, (3, 3, 3, 3)), ("NHWC", "HWIO", "NHWC")
    filtered = jax.lax.conv_general_dilated(padded, kernel, (1, 1), "VALID", dimension_numbers=layout)[0]
    standard = (filtered - filtered.mean((0, 1))) / (filtered.std((0, 1)) + 1e-3)
    share = jax.random.uniform(blend_key, minval=0.5)
    return share * jnp.clip(0.5 + standard / 4, 0, 1) + (1 - share) * image


def _of_restyled(model: Model, inputs: Inputs) -> Array:
    return model.tower("encoder", {"image": jax.lax.map(restyle, inputs["image"])})


class Frozen:
    """Gives `Rows` for any base. The generator's backbone meets each restyled image once."""

    def __init__(self, generator: Model) -> None:
        self.generator = generator
        self._restyled: dict[int, np.ndarray] = {}

    def clean(self, base: Model, images: Images) -> Rows:
        def of(model: Model) -> np.ndarray:
            return _in_order(features(model, "encoder", model.spec.depths["encoder"], [images]), images)

        return Rows(of(base), of(self.generator), images.labels)

    def restyled(self, base: Model, images: Images) -> Rows:
        new = images.take([int(digest) not in self._restyled for digest in images.digests])
        if len(new):
            styles = inference.gather(_of_restyled, self.generator, new)
            self._restyled |= dict(zip(new.digests.tolist(), styles, strict=True))
        ours = inference.gather(_of_restyled, base, images)
        return Rows(ours, _in_order(self._restyled, images), images.labels)


def _in_order(rows: dict[int, np.ndarray], images: Images) -> np.ndarray:
    return np.stack([rows[digest] for digest in images.digests.tolist()])
