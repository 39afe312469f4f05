"""A contact sheet: a few images of every class in every domain, to see the shift and any wrong labels."""

import io
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dgjax.data.images import Images
from dgjax.data.pixels.decode import decode
from dgjax.errors import ConfigError
from dgjax.runtime import storage
from dgjax.runtime.console import printable, progress

MAX_CLASSES, MAX_DOMAINS = 400, 24
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".pdf": "PDF"}
_TILE, _GAP, _MARGIN, _HEADER, _NAMES = 80, 3, 16, 36, 190


def format_for(path: str) -> str:
    if (kind := _FORMATS.get(os.path.splitext(path)[1].lower())) is None:
        raise ConfigError(f"The contact sheet {path} must end in one of {', '.join(_FORMATS)}.")
    return kind


def save_sheet(domains: Sequence[Images], path: str) -> None:
    buffer = io.BytesIO()
    draw_sheet(domains).save(buffer, format_for(path))
    storage.write_bytes(path, buffer.getvalue())


def draw_sheet(every: Sequence[Images]) -> Image.Image:
    """A row for each class and a column for each domain. The domains share one table of classes."""
    domains, classes, font = every[:MAX_DOMAINS], every[0].classes[:MAX_CLASSES], _font()
    samples = int(np.clip(16 // len(domains), 1, 8))
    step = _TILE + _GAP
    column, left = (
        samples * step + _MARGIN,
        min(_NAMES, int(max(font.getlength(printable(name)) for name in classes))) + 2 * _MARGIN,
    )
    cut = len(every) > MAX_DOMAINS or len(every[0].classes) > MAX_CLASSES
    size = (left + column * len(domains), _HEADER + step * len(classes) + (_HEADER if cut else _MARGIN))
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    for i, images in enumerate(domains):
        draw.text((left + i * column, _HEADER // 2), _fit(images.name, font, column - 6), "black", font, "lm")
    for label, name in enumerate(progress(classes, desc="Drawing the sheet")):
        top = _HEADER + label * step
        draw.text((left - _MARGIN, top + _TILE // 2), _fit(name, font, _NAMES), "black", font, "rm")
        for i, images in enumerate(domains):
            tiles = _tiles(images, label, samples)
            for j, tile in enumerate(tiles):
                sheet.paste(tile, (left + i * column + j * step, top))
            if not tiles:
                draw.text((left + i * column, top + _TILE // 2), "none", "firebrick", font, "lm")
    if cut:
        note = f"{len(classes)} of {len(every[0].classes)} classes, {len(domains)} of {len(every)} domains"
        draw.text((_MARGIN, sheet.height - _HEADER // 2), note, "black", font, "lm")
    return sheet


def _tiles(images: Images, label: int, samples: int) -> list[Image.Image]:
    """Evenly spaced examples, since neighbouring files tend to be alike."""
    members = np.flatnonzero(images.labels == label)
    chosen = members[np.linspace(0, len(members), min(samples, len(members)), endpoint=False, dtype=int)]
    return [_tile(decode(images.read(i), images.path(i), _TILE, images.pixel_range)) for i in chosen]


def _tile(image: Image.Image) -> Image.Image:
    """The whole image on grey, with a frame that shows where a white one ends."""
    width, height = (max(1, round(side * (_TILE - 2) / max(image.size))) for side in image.size)
    tile = Image.new("RGB", (_TILE, _TILE), "gainsboro")
    tile.paste(image.resize((width, height)), ((_TILE - width) // 2, (_TILE - height) // 2))
    return tile


def _font() -> ImageFont.FreeTypeFont:
    """Pillow's own font has no accents."""
    import matplotlib

    return ImageFont.truetype(os.path.join(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 15)


def _fit(text: str, font: ImageFont.FreeTypeFont, width: int) -> str:
    text = printable(text)
    if font.getlength(text) <= width + 1:
        return text
    while font.getlength(text + "…") > width:
        text = text[:-1]
    return text + "…"
