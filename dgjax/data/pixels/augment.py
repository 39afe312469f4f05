"""torchvision's training augmentation, drawn and applied on the device.

In order: random resized crop, flip, colour jitter in a random order, greyscale. Values stay floats
in [0, 1] throughout, where torchvision rounds to bytes after each operation.

For slides, scans and satellite images, which have no up, there are also rotation, zoom and stain jitter.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ASPECTS = (3 / 4, 4 / 3)
ATTEMPTS = 10
# The optical density of haematoxylin, eosin and DAB in red, green and blue (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
STAIN_SCALE = 0.25
STAIN_SHIFT = 0.1


@dataclass(frozen=True)
class Augmentation:
    area: float  # the smallest share of the image that a crop keeps
    flip: float = 0.5  # probability
    jitter: float = 1.0  # probability
    strength: float = 0.0  # of brightness, contrast and saturation
    hue: float = 0.0  # in turns
    grey: float = 0.0  # probability
    centred: bool = False  # a small crop anywhere else would often miss the subject
    rotate: bool = False  # by any angle, after the crop
    zoom_out: float = 1.0  # the most that a rotated crop is shrunk by
    stain: bool = False


AUGMENTATIONS = {
    "none": None,
    "crop": Augmentation(area=0.7, flip=0.0, jitter=0.0),
    "domainbed": Augmentation(area=0.7, strength=0.3, hue=0.3, grey=0.1),
    "lrdg": Augmentation(area=0.8, jitter=0.8, strength=0.4, hue=0.1, grey=0.2),
    "rotation": Augmentation(area=0.7, strength=0.15, hue=0.03, rotate=True),
    "stain": Augmentation(area=0.7, strength=0.15, hue=0.03, rotate=True, stain=True),
    "stain_zoom": Augmentation(
        area=0.16, strength=0.15, hue=0.03, centred=True, rotate=True, zoom_out=2.0, stain=True
    ),
}


def augment(key: Array, canvas: Array, frame: Array, size: int, kind: Augmentation) -> Array:
    """One image. It fills the top left of the uint8 `canvas`; `frame` is (height, width, aspect)."""
    crop_key, flip_key, jitter_key, grey_key = jax.random.split(key, 4)
    box = draw_box(crop_key, frame[2], kind.area)
    if kind.centred:
        box = box.at[:2].set((1 - box[2:]) / 2)
    image = resized_crop(canvas, frame[:2], box, size, jax.random.bernoulli(flip_key, kind.flip))
    if kind.rotate:
        turn, zoom = jax.random.uniform(jax.random.fold_in(key, 4), (2,))
        image = rotate(image, 2 * jnp.pi * turn, kind.zoom_out**zoom)
    if kind.stain:
        scale, shift = jax.random.uniform(jax.random.fold_in(key, 5), (2, 3), minval=-1, maxval=1)
        image = restain(image, 1 + STAIN_SCALE * scale, STAIN_SHIFT * shift)
    if kind.jitter:
        image = jitter(jitter_key, image, kind)
    image = jnp.where(jax.random.bernoulli(grey_key, kind.grey), luma(image), image)
    return jnp.moveaxis(image, 0, -1)


def draw_box(key: Array, aspect: Array, smallest_area: float) -> Array:
    """(top, left, height, width) as shares of the image: the first attempt that fits, else the centre."""
    area_key, ratio_key, corner_key = jax.random.split(key, 3)
    area = jax.random.uniform(area_key, (ATTEMPTS,), minval=smallest_area, maxval=1)
    low, high = jnp.log(jnp.array(ASPECTS))
    ratio = jnp.exp(jax.random.uniform(ratio_key, (ATTEMPTS,), minval=low, maxval=high))
    sides = jnp.sqrt(jnp.stack([area * aspect / ratio, area * ratio / aspect], -1))
    fits = (sides <= 1).all(-1)
    fallback = jnp.minimum(1, jnp.stack([aspect / ASPECTS[0], ASPECTS[1] / aspect]))
    side = jnp.where(fits.any(), sides[fits.argmax()], fallback)
    corner = (1 - side) * jnp.where(fits.any(), jax.random.uniform(corner_key, (2,)), 0.5)
    return jnp.concatenate([corner, side])


def resized_crop(canvas: Array, extent: Array, box: Array, size: int, flip: Array) -> Array:
    """Crops, resizes and flips in two matrix products. The result has its channels first."""
    length = jnp.maximum(jnp.round(box[2:] * extent), 1)
    start = jnp.minimum(jnp.round(box[:2] * extent), extent - length)
    rows = _bilinear(start[0], length[0], canvas.shape[0], size)
    columns = _bilinear(start[1], length[1], canvas.shape[1], size)
    planes = jnp.moveaxis(canvas, -1, 0) / 255
    columns = jnp.where(flip, columns[::-1], columns)
    return jnp.clip(jnp.einsum("yh,chw,xw->cyx", rows, planes, columns, precision="highest"), 0, 1)


def _bilinear(start: Array, length: Array, source: int, size: int) -> Array:
    """Pillow's antialiased bilinear weights, `[size, source]`, over `length` pixels from `start`."""
    scale = length / size
    pixel = jnp.arange(source) + 0.5
    centre = start + (jnp.arange(size)[:, None] + 0.5) * scale
    weights = jnp.maximum(0, 1 - jnp.abs(pixel - centre) / jnp.maximum(scale, 1))
    weights *= (pixel > start) & (pixel < start + length)
    return weights / weights.sum(-1, keepdims=True)


def rotate(image: Array, angle: Array, shrink: Array) -> Array:
    """Turns a square image anticlockwise about its centre, and shrinks it. Reflections fill the rest."""
    centre = (image.shape[-1] - 1) / 2
    y, x = shrink * (jnp.indices(image.shape[1:]) - centre)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    source = [centre + cos * y + sin * x, centre + cos * x - sin * y]
    return jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, source, 1, "mirror"))(image)


def restain(image: Array, scale: Array, shift: Array) -> Array:
    """Scales and shifts the amount of each stain (Tellez et al., 2018), in which log intensity is linear."""
    density = -jnp.log(jnp.maximum(image, 1 / 255))
    amounts = jnp.einsum("cyx,cs->yxs", density, np.linalg.inv(STAINS), precision="highest")
    density = jnp.einsum("yxs,sc->cyx", scale * amounts + shift, STAINS, precision="highest")
    return jnp.minimum(jnp.exp(-density), 1)


def jitter(key: Array, image: Array, kind: Augmentation) -> Array:
    on_key, order_key, factor_key, hue_key = jax.random.split(key, 4)
    on = jax.random.bernoulli(on_key, kind.jitter)
    factors = 1 + on * kind.strength * jax.random.uniform(factor_key, (3,), minval=-1, maxval=1)
    turn = on * kind.hue * jax.random.uniform(hue_key, minval=-1, maxval=1)
    return adjust_colours(image, jax.random.permutation(order_key, 4), factors, turn)


def adjust_colours(image: Array, order: Array, factors: Array, turn: Array) -> Array:
    """Brightness (0), contrast (1), saturation (2) and hue (3), in the given order.

    The first three blend the image with black, its mean grey and its grey. A batch runs every branch
    for every image, so the costly hue shift is done once, between the blends before and after it.
    """
    hue_at = jnp.argmax(order == 3)
    blends = order[jnp.arange(3) + (jnp.arange(3) >= hue_at)]

    def blend_where(chosen: Array, image: Array) -> Array:
        for kind, active in zip(blends, chosen, strict=True):
            factor = jnp.where(active, factors[kind], 1)
            grey = luma(image)
            other = jnp.where(kind == 2, grey, (kind == 1) * grey.mean())
            image = jnp.clip(factor * image + (1 - factor) * other, 0, 1)
        return image

    before = jnp.arange(3) < hue_at
    return blend_where(~before, shift_hue(blend_where(before, image), turn))


def luma(image: Array) -> Array:
    return 0.299 * image[0] + 0.587 * image[1] + 0.114 * image[2]


def shift_hue(image: Array, turn: Array) -> Array:
    """Turns HSV's hue, keeping each pixel's largest and smallest channel."""
    r, g, b = image
    value = jnp.maximum(jnp.maximum(r, g), b)
    chroma = value - jnp.minimum(jnp.minimum(r, g), b)
    sixths = jnp.where(value == r, g - b, jnp.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
    k = jnp.array([5.0, 3.0, 1.0])[:, None, None] + sixths / jnp.maximum(chroma, 1e-12) + 6 * turn
    k -= 6 * jnp.floor(k / 6)
    return value - chroma * jnp.clip(jnp.minimum(k, 4 - k), 0, 1)
