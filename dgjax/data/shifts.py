"""Images as another camera might have taken them, for choosing a model when there is only one source."""

import dataclasses
import io

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from dgjax.data.images import Images, with_range
from dgjax.data.pixels import cache


def _tinted(image: Image.Image, random: np.random.Generator) -> Image.Image:
    gain, gamma = random.uniform(0.75, 1.25, 3), np.exp(random.uniform(-0.4, 0.4))
    return _from_floats(gain * (np.asarray(image) / 255) ** gamma)


def _faded(image: Image.Image, random: np.random.Generator) -> Image.Image:
    paler = ImageEnhance.Color(image).enhance(random.uniform(0.3, 0.7))
    return ImageEnhance.Contrast(paler).enhance(random.uniform(0.5, 0.8))


def _blurred(image: Image.Image, random: np.random.Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(image.width * random.uniform(0.005, 0.012)))


def _noisy(image: Image.Image, random: np.random.Generator) -> Image.Image:
    pixels = np.asarray(image) / 255
    return _from_floats(pixels + random.normal(0, random.uniform(0.03, 0.08), pixels.shape))


def _closer(image: Image.Image, random: np.random.Generator) -> Image.Image:
    margin = image.width * random.uniform(0.08, 0.18)
    return image.resize(image.size, box=(margin, margin, image.width - margin, image.height - margin))


SHIFTS = (_tinted, _faded, _blurred, _noisy, _closer)


def shifted(images: Images, size: int, resize: str) -> Images:
    """A copy of each image under one shift, which its content alone decides. It stays in its group."""
    files = []
    for i, digest in enumerate(images.digests.tolist()):
        shift, file = SHIFTS[digest % len(SHIFTS)], io.BytesIO()
        image = Image.fromarray(cache.plain(images, i, size, resize))
        shift(image, np.random.default_rng(digest)).save(file, "BMP")
        files.append(file.getvalue())
    paths = [images.path(i) for i in range(len(images))]
    copies = Images.from_bytes(images.name, images.classes, files, images.labels, paths)
    return with_range(dataclasses.replace(copies, groups=images.groups), images.pixel_range)


def _from_floats(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(np.round(255 * pixels.clip(0, 1)).astype(np.uint8))
