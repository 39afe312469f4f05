"""Images in which a network would see little or nothing, and the range of values that avoids it.

`traits` is a catalog's, with a row of `index.TRAITS` for each of its files.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dgjax.data.images import Images, join
from dgjax.data.problems import Problem
from dgjax.errors import DataError
from dgjax.runtime import ranges
from dgjax.runtime.words import count

BLANK = 2  # of 255: the most that the levels of a blank image differ by
DARK = 16  # of 255: what the brightest of 12 bits becomes when it is read as 16
DIM = 64  # the same for 14 bits


def fitting_range(traits: np.ndarray, domains: Sequence[Images]) -> str | None:
    """The first range in which the deep images of these domains are not dim, nor dark in any one domain.

    In order: the usual range of their type, the bits that they use, their lowest to their highest value,
    those two without the most extreme images, which may have a faulty pixel, and each image's own.
    """
    deep = [own[_is_deep(own)] for own in (traits[each.rows] for each in domains) if _is_deep(own).any()]
    if not deep:
        return None
    pooled = np.concatenate(deep)
    candidates: list[str | None] = []
    fixed = np.all(pooled["black"] == 0)  # and not each image's own, as for negative values
    if fixed and all(len(np.unique(own["white"])) == 1 for own in deep):
        candidates.append(None)
    for share in (1, 0.95):
        lowest = float(np.quantile(pooled["low"], 1 - share, method="higher"))
        highest = float(np.quantile(pooled["high"], share, method="lower"))
        if lowest >= 0 and highest > 2:
            candidates.append(ranges.parse((0, 2 ** math.ceil(math.log2(highest + 1)) - 1)))
        if lowest < highest:
            candidates.append(ranges.parse((lowest, highest)))
    for candidate in candidates:
        if _spread(pooled, candidate) > DIM and all(_spread(own, candidate) > 2 * DARK for own in deep):
            return candidate
    return ranges.OWN


def require_visible(traits: np.ndarray, target: Images) -> None:
    """Refuses a target that is blank only because it was recorded on another scale than the sources."""
    traits = traits[target.rows]
    deep = traits[_is_deep(traits)]
    deep = deep[deep["low"] < deep["high"]]
    if 2 * len(deep) > len(traits) and _spread(deep, target.pixel_range) <= DARK:
        raise DataError(
            f"Target {target.name} would be blank or nearly so in the range that suits the sources: its "
            f"values run from {deep['low'].min():g} to {deep['high'].max():g}. Set data.pixel_range to black "
            f"and white for all domains, such as 0,4095, or to {ranges.OWN!r} for each image's own."
        )


def _is_deep(traits: np.ndarray) -> np.ndarray:
    return traits["black"] < traits["white"]


def _levels(traits: np.ndarray, pixel_range: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Each image's lowest and highest level, of 255."""
    low = traits["low"].copy()
    high = traits["high"].copy()
    for i in np.flatnonzero(_is_deep(traits)).tolist():
        values = low[i], high[i]
        usual = traits["black"][i], traits["white"][i]
        low[i], high[i] = ranges.to_8_bits(np.array(values), *ranges.chosen(pixel_range, values, usual))
    return low, high


def _spread(traits: np.ndarray, pixel_range: str | None) -> float:
    """The levels that some images cover together, without the most extreme of them."""
    sample = traits[:: 1 + len(traits) // 2000]
    low, high = _levels(sample, pixel_range)
    return float(np.quantile(high, 0.9, method="lower") - np.quantile(low, 0.1, method="higher"))


def problems(traits: np.ndarray, domains: Sequence[Images]) -> Iterator[Problem]:
    images = join(domains)
    path = images.path
    pixel_range = images.pixel_range
    traits = traits[images.rows]
    deep = _is_deep(traits)
    low, high = _levels(traits, pixel_range)
    lost = deep & (traits["low"] < traits["high"]) & (high - low <= DARK)
    for i in np.flatnonzero((high - low <= BLANK) & ~lost).tolist():
        yield Problem(path(i), "blank: the whole image has one shade")
    if not deep.any():
        if pixel_range:
            yield Problem("data.pixel_range", "changes nothing here, since no image has more than 8 bits")
        return
    lowest = min(traits["low"][deep].min(), 0)
    highest = traits["high"][deep].max()
    if lost.any():
        yield _one_for_all(
            lost,
            path,
            f"blank or nearly so, since values from {traits['low'][lost].min():g} to "
            f"{traits['high'][lost].max():g} fill little of the range from black to white. Set "
            f"data.pixel_range to the sensor's range, such as {traits['low'][lost].min():g},"
            f"{traits['high'][lost].max():g}, or to {ranges.OWN!r} for each image's own",
        )
    guesses = np.unique(traits[["black", "white"]][deep]).tolist()
    if pixel_range is None and len(guesses) > 1:
        shown = " and ".join(f"{black:g} to {white:g}" for black, white in guesses[:2])
        yield _one_for_all(
            deep,
            path,
            f"scaled from {len(guesses)} different ranges, such as {shown}, so brightness is not "
            f"comparable. Set data.pixel_range, such as {lowest:g},{highest:g}",
        )


def _one_for_all(chosen: np.ndarray, path: Callable[[int], str], reason: str) -> Problem:
    others = int(chosen.sum()) - 1
    return Problem(
        path(int(chosen.argmax())), f"with {count(others, 'other')}, {reason}" if others else reason
    )
