"""What a report is made of: sections, grids and cells of plain text, which each format escapes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dgjax.experiments.results import Setup
from dgjax.scoring.paired import Difference


class Grid(NamedTuple):
    caption: str
    rows: Sequence[Sequence[str]]  # the first is the header
    notes: Sequence[str] = ()


class Section(NamedTuple):
    title: str
    grids: Sequence[Grid]
    lead: str = ""  # a sentence to read first


class Bold(str):
    """A cell that is set in bold, in the formats that can."""


def percent(share: float | None, sign: str = "") -> str:
    return "-" if share is None or math.isnan(share) else f"{100 * share:{sign}.1f}"


def interval(gain: Difference) -> str:
    return "-" if gain.low is None else f"{percent(gain.low, '+')} to {percent(gain.high, '+')}"


def traits(setup: Setup) -> Mapping[str, str]:
    """A setup's network and training data, in words."""
    start = {"": "", "default": "", "none": " from scratch"}.get(setup.weights, f" ({setup.weights})")
    resized = {"": "", "squash": "", "crop": " cropped"}.get(setup.resize, f" ({setup.resize})")
    return {
        "backbone": setup.backbone + start,
        "images": f"{setup.image_size} px{resized}" if setup.image_size else "",
        "sources": f"trained on {' + '.join(setup.sources)}" if setup.sources else "",
    }


def with_traits(name: str, setup: Setup, others: Sequence[Setup]) -> str:
    """A method's name, with whatever tells its setup from the others."""
    own = traits(setup)
    words = [own[key] for key in own if any(traits(each)[key] != own[key] for each in others)]
    if all(each.weights == setup.weights for each in others if each.backbone == setup.backbone):
        words = [setup.backbone if each == own["backbone"] else each for each in words]
    if any(traits(each) == own and each.network != setup.network for each in others):
        words.append(f"network {setup.network[:8] or 'not recorded'}")
    return f"{name} ({', '.join(filter(None, words))})" if any(words) else name
