"""Whether two files show one picture: saved again, resized, flipped or turned by quarters."""

import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from dgjax.data.images import Images, hash_bytes
from dgjax.data.pixels.decode import decode, format_of
from dgjax.runtime import ranges

SIDE = 32
_DETAIL = 256  # the side at which a pair is confirmed
_WAVES = np.cos(np.pi * np.arange(12)[:, None] * (np.arange(SIDE) + 0.5) / SIDE)
_TINY = 64  # pixels a side, below which different pictures can be as alike as copies
# How far the thumbnails of copies, and of a fixed camera's shots, may differ, as shares of their contrast.
_ALIKE = 1 / 4
_SAME_SCENE = 1 / 2
_IN_ONE_SPOT = 16  # of 255: how far copies may differ anywhere, once smoothed
_STILL = 0.08  # pixels, by which a copy may be displaced
_RESAMPLED = 0.5  # likewise, since programs that resize disagree on where a pixel's centre is


class Thumbnail(NamedTuple):
    grey: np.ndarray  # float32, [SIDE, SIDE]
    encoding: int  # equal for files of one size and compression, as those of one camera are
    is_tiny: bool


def _spectrum(grey: np.ndarray) -> np.ndarray:
    """A cosine transform's low frequencies. A flip negates the odd ones. A turn also swaps the axes."""
    return _WAVES @ (grey - grey.mean()) @ _WAVES.T


def perceptual_hash(grey: Image.Image) -> int:
    """The signs of products of frequencies that are an even number apart, which no flip or turn changes."""
    spectrum = _spectrum(_shrunk(grey, (SIDE, SIDE)))
    products = sum(each[:8, :8] * each[4:12, 2:10] for each in (spectrum, spectrum.T))
    return int.from_bytes(np.packbits(products > 0).tobytes())


def position(one: Thumbnail) -> np.ndarray:
    """Nine numbers that are close for copies, and tell look-alikes apart better than a hash does."""
    sizes = np.abs(_spectrum(one.grey))
    return (sizes + sizes.T)[np.tril_indices(4)][1:]


def _shrunk(grey: Image.Image, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(grey.resize(size, Image.Resampling.BILINEAR), np.float32)


def _grey(content: bytes, at_least: int | None = None) -> Image.Image:
    return decode(content, at_least=at_least, pixel_range=ranges.OWN).convert("L")


def _jpeg_tables(content: bytes) -> dict[int, list[int]] | None:
    return JpegImageFile(io.BytesIO(content)).quantization if format_of(content) == "JPEG" else None


def thumbnail(images: Images, i: int) -> Thumbnail:
    content = images.read(i)
    grey = _grey(content, SIDE)
    encoding = hash_bytes(repr((sorted(grey.size), _jpeg_tables(content))).encode())
    return Thumbnail(_shrunk(grey, (SIDE, SIDE)), encoding, min(grey.size) < _TINY)


def _turns(pixels: np.ndarray) -> list[np.ndarray]:
    return [np.rot90(side, quarters) for side in (pixels, pixels.T) for quarters in range(4)]


def differences(one: Thumbnail, others: Sequence[Thumbnail]) -> np.ndarray:
    """`[others, turns]`: how far each differs from each turn of `one`, as a share of their contrast."""
    greys = np.array([*_turns(one.grey), *(each.grey for each in others)], np.float64)
    halved = greys.reshape(-1, SIDE // 2, 2, SIDE // 2, 2).sum(4).sum(2).reshape(len(greys), -1)
    ours, theirs = np.split(halved - halved.mean(1, keepdims=True), [8])
    contrast = np.minimum(ours[0].std(), theirs.std(1, keepdims=True))
    return (theirs[:, None] - ours).std(2) / np.maximum(contrast, 1e-6)


def are_copies(
    one: Thumbnail,
    other: Thumbnail,
    sample: Callable[[], Sequence[Thumbnail]],
    files: Callable[[], Sequence[bytes]] | None = None,
    is_alone: bool = False,
) -> bool:
    """Compares the thumbnails, and then the two `files`, if they are at hand.

    `sample` is of the first image's domain, and shows how alike different pictures are there. A pair that
    `is_alone` resembles no third picture.
    """
    (by_turn,) = differences(one, [other])
    apart, turn = by_turn.min(), int(by_turn.argmin())
    if apart >= _ALIKE:
        return False
    usual = differences(one, sample())[:, 0]
    is_of_the_camera = [each.encoding in (one.encoding, other.encoding) for each in sample()]
    shots = usual[(usual > 0) & (usual < _SAME_SCENE) & is_of_the_camera]
    is_tiny = one.is_tiny or other.is_tiny
    is_fixed_camera = turn == 0 and len(shots) > max(2, len(usual) / 8)
    has_look_alikes = is_tiny or is_fixed_camera
    is_edited = is_alone and not is_tiny and apart < np.median(usual) / 7  # as by a watermark
    # Among look-alikes, only another size or compression can explain a difference.
    must_be_exact = has_look_alikes and one.encoding == other.encoding and not is_edited
    if must_be_exact and apart > _ALIKE / 25:
        return False

    ours, theirs = _at_one_size(files(), turn) if files else (_turns(one.grey)[turn], other.grey)
    displacement, residual = _mismatch(ours, theirs)
    is_clean = np.abs(residual).max() < _IN_ONE_SPOT
    if is_edited:
        return bool(residual.std() < _ALIKE * ours.std())
    if must_be_exact:
        return bool(is_clean and np.mean(ours != theirs) < 0.01)
    if is_fixed_camera and files and not is_tiny and (saved_again := _was_saved_again(files())) is not None:
        return saved_again
    if is_fixed_camera and apart > np.median(shots) / 3:
        return False
    is_resampled = one.encoding != other.encoding and not has_look_alikes
    return bool(is_clean and displacement < (_RESAMPLED if is_resampled else _STILL))


def _was_saved_again(files: Sequence[bytes]) -> bool | None:
    """Whether one file, compressed as the other is, nearly gives the other. None if their sizes differ."""
    greys = list(map(_grey, files))
    if greys[0].size != greys[1].size:
        return None
    pixels = [np.asarray(grey, np.float32) for grey in greys]
    before = np.abs(pixels[0] - pixels[1]).mean()
    for grey, other, tables in zip(greys, pixels[::-1], map(_jpeg_tables, files[::-1]), strict=True):
        if tables:
            grey.save(again := io.BytesIO(), "JPEG", qtables=[tables[0]])
            if np.abs(np.asarray(Image.open(again)) - other).mean() < before / 2:
                return True
    return bool(before < 0.1)


def _at_one_size(files: Sequence[bytes], turn: int) -> tuple[np.ndarray, np.ndarray]:
    ours, theirs = (_grey(content, _DETAIL) for content in files)
    ours = Image.fromarray(_turns(np.asarray(ours))[turn])
    size = min(ours.width, theirs.width, _DETAIL), min(ours.height, theirs.height, _DETAIL)
    return _shrunk(ours, size), _shrunk(theirs, size)


def _mismatch(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, np.ndarray]:
    """The displacement between two pictures, and what that, blur and brightness leave of their difference."""
    from scipy import ndimage

    ours, theirs = (ndimage.gaussian_filter(each, 1 + min(each.shape) / _DETAIL) for each in (ours, theirs))
    mean = (ours + theirs) / 2
    slopes = [ndimage.correlate1d(mean, [-0.5, 0, 0.5], axis) for axis in (0, 1)]
    causes = np.stack([*slopes, ndimage.laplace(mean), np.ones_like(mean)], -1).reshape(-1, 4)
    weights = np.linalg.lstsq(causes, (ours - theirs).ravel())[0]
    return float(np.hypot(*weights[:2])), (ours - theirs).ravel() - causes @ weights
