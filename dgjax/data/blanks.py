"""Images in which a network would see little or nothing, and ranges that had to be guessed."""

from collections.abc import Callable, Iterator

import numpy as np

from dgjax.data.listing import Problem
from dgjax.runtime import ranges
from dgjax.runtime.words import count

BLANK = 2  # of 255: the most that the levels of a blank image differ by
DARK = 16  # of 255: what the brightest of 12 bits becomes when it is read as 16


def problems(traits: np.ndarray, path: Callable[[int], str], pixel_range: str | None) -> Iterator[Problem]:
    """`traits` has a row of `index.TRAITS` for each usable image."""
    deep = traits["black"] < traits["white"]
    low, high = traits["low"].copy(), traits["high"].copy()
    for i in np.flatnonzero(deep).tolist():
        values, usual = (low[i], high[i]), (traits["black"][i], traits["white"][i])
        low[i], high[i] = ranges.to_8_bits(np.array(values), *ranges.chosen(pixel_range, values, usual))
    lost = deep & (traits["low"] < traits["high"]) & (high - low <= DARK)
    for i in np.flatnonzero((high - low <= BLANK) & ~lost).tolist():
        yield Problem(path(i), "blank: the whole image has one shade")
    if not deep.any():
        if pixel_range:
            yield Problem("data.pixel_range", "changes nothing here, since no image has more than 8 bits")
        return
    lowest, highest = min(traits["low"][deep].min(), 0), traits["high"][deep].max()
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
