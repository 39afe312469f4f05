"""Contact sheets: a few images of every class in every domain, or numbered images without labels."""

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from dgjax.data.images import Images
from dgjax.data.pixels.decode import decode
from dgjax.errors import ConfigError
from dgjax.runtime import outputs, storage
from dgjax.runtime.console import printable, progress

MAX_CLASSES = 400
MAX_DOMAINS = 24
_MARK = "dgjax contact sheet"
_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".pdf": "PDF"}
_TILE = 80
_LARGE_TILE = 200
_COLUMNS = 6
_SAMPLE = 48
_GAP = 3
_MARGIN = 16
_HEADER = 36
_NAMES = 190


def format_for(path: str) -> str:
    kind = _FORMATS.get(os.path.splitext(path)[1].lower())
    if kind is None:
        raise ConfigError(f"The contact sheet {path} must end in one of {', '.join(_FORMATS)}.")
    return kind


def save(sheet: Image.Image, path: str, note: str = "") -> None:
    kind = format_for(path)
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", f"{_MARK} {note}".strip())
    marks: dict[str, dict[str, Any]] = {
        "PNG": {"pnginfo": text},
        "JPEG": {"comment": _MARK},
        "PDF": {"comment": _MARK},  # which goes into the JPEG that the PDF starts with
    }
    buffer = io.BytesIO()
    sheet.save(buffer, kind, **marks[kind])
    storage.write_bytes(path, buffer.getvalue())


def is_sheet(file: epath.Path) -> bool:
    return has_mark(outputs.first_bytes(file))


def has_mark(content: bytes) -> bool:
    return _MARK.encode() in content[:4096]


def draw_sample(images: Images) -> Image.Image:
    spaced = np.linspace(0, len(images), min(_SAMPLE, len(images)), endpoint=False, dtype=int)
    return draw_grid(images.take(spaced), [os.path.basename(images.path(i)) for i in spaced])


def draw_grid(images: Images, captions: Sequence[str]) -> Image.Image:
    """Each image above its caption, large enough to label."""
    font = _font()
    columns = min(_COLUMNS, len(images))
    width = _LARGE_TILE + _GAP
    height = _LARGE_TILE + _HEADER
    sheet = Image.new("RGB", (columns * width + _GAP, -(-len(images) // columns) * height + _GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for i, caption in enumerate(progress(captions, desc="Drawing the sheet")):
        left = _GAP + i % columns * width
        top = _GAP + i // columns * height
        sheet.paste(_tile(images, i, _LARGE_TILE), (left, top))
        draw.text((left, top + _LARGE_TILE + _GAP), _fit(caption, font, _LARGE_TILE - _MARGIN), "black", font)
    return sheet


def draw_sheet(every: Sequence[Images]) -> Image.Image:
    """A row for each class and a column for each domain. The domains share one table of classes."""
    domains = every[:MAX_DOMAINS]
    classes = every[0].classes[:MAX_CLASSES]
    font = _font()
    samples = int(np.clip(16 // len(domains), 1, 8))
    step = _TILE + _GAP
    column = samples * step + _MARGIN
    left = min(_NAMES, int(max(font.getlength(printable(name)) for name in classes))) + 2 * _MARGIN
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
    return [_tile(images, i, _TILE) for i in chosen]


def _tile(images: Images, i: int, size: int) -> Image.Image:
    """The whole image on grey, with a frame that shows where a white one ends."""
    image = decode(images.read(i), images.path(i), size, images.pixel_range)
    width, height = (max(1, round(side * (size - 2) / max(image.size))) for side in image.size)
    tile = Image.new("RGB", (size, size), "gainsboro")
    tile.paste(image.resize((width, height)), ((size - width) // 2, (size - height) // 2))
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
