"""Accuracies as their papers print them, in percent. None of these was measured with dgjax."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dgjax.data import benchmarks
from dgjax.experiments.report.blocks import Grid
from dgjax.experiments.results import Setup

DISPEL = "Chang et al., DISPEL"
LRDG = "Ding et al., LRDG"
DOMAINBED = "Gulrajani and Lopez-Paz, DomainBed"


class Figure(NamedTuple):
    method: str
    backbone: str
    paper: str
    average: float
    domains: tuple[float, ...] = ()  # in the sorted order of their names, where they are given


FIGURES = {
    "pacs": (
        Figure("erm", "resnet50", DOMAINBED, 85.5),
        Figure("coral", "resnet50", DOMAINBED, 86.2),
        Figure("erm", "resnet50", DISPEL, 86.4, (83.7, 81.8, 96.7, 83.4)),
        Figure("dispel", "resnet50", DISPEL, 88.2, (87.1, 82.5, 98.0, 85.2)),
        Figure("erm", "resnet18", LRDG, 79.54, (77.95, 74.24, 95.89, 70.11)),
        Figure("lrdg", "resnet18", LRDG, 85.48, (81.88, 80.20, 95.21, 84.65)),
        Figure("erm", "resnet50", LRDG, 82.67, (82.89, 80.49, 95.01, 72.29)),
        Figure("lrdg", "resnet50", LRDG, 88.63, (86.57, 85.78, 95.57, 86.59)),
        Figure("erm", "alexnet", LRDG, 69.12, (61.13, 68.77, 87.96, 58.63)),
        Figure("lrdg", "alexnet", LRDG, 77.33, (72.01, 72.97, 89.50, 74.86)),
    ),
    "vlcs": (
        Figure("erm", "resnet50", DOMAINBED, 77.5),
        Figure("coral", "resnet50", DOMAINBED, 78.8),
        Figure("dispel", "resnet50", DISPEL, 79.3),
        Figure("erm", "alexnet", LRDG, 72.01, (96.17, 61.81, 63.78, 66.27)),
        Figure("lrdg", "alexnet", LRDG, 75.15, (96.85, 65.53, 69.27, 68.95)),
    ),
    "office_home": (
        Figure("erm", "resnet50", DOMAINBED, 66.5),
        Figure("coral", "resnet50", DOMAINBED, 68.7),
        Figure("erm", "resnet50", DISPEL, 69.9),
        Figure("dispel", "resnet50", DISPEL, 73.3),
        Figure("erm", "resnet18", LRDG, 60.41, (52.23, 46.20, 70.14, 73.07)),
        Figure("lrdg", "resnet18", LRDG, 65.75, (61.73, 52.43, 72.96, 75.89)),
    ),
    "terra_incognita": (
        Figure("erm", "resnet50", DOMAINBED, 46.1),
        Figure("coral", "resnet50", DOMAINBED, 47.6),
        Figure("dispel", "resnet50", DISPEL, 50.4, (54.7, 48.1, 56.3, 42.3)),
    ),
    "domainnet": (
        Figure("erm", "resnet50", DOMAINBED, 40.9),
        Figure("coral", "resnet50", DOMAINBED, 41.5),
        Figure("dispel", "resnet50", DISPEL, 44.1, (63.4, 20.1, 48.2, 14.2, 63.4, 54.9)),
    ),
}


def grid(*setups: Setup) -> Grid:
    """The papers' figures for the benchmark that has the domains of these setups, if there is one."""
    domains, figures = _figures(setups[0])
    lines = [["method", "backbone", *domains, "average", "paper"]]
    for each in figures:
        decimals = 2 if each.paper == LRDG else 1
        average, *values = (f"{value:.{decimals}f}" for value in (each.average, *each.domains))
        values = values or ["-"] * len(domains)
        lines.append([f"{each.method.upper()} (published)", each.backbone, *values, average, each.paper])
    notes = [*_caveats(setups), "Each paper has its own protocol, so compare the rows of one paper only."]
    unknown = [f"No published figures are known for {setups[0].dataset}."]
    caption = "Published accuracy at full size, %. Copied from the papers, not measured here."
    return Grid(caption, lines, notes if figures else unknown)


def lines(setups: Sequence[Setup]) -> Iterator[dict[str, Any]]:
    """The same for a CSV file."""
    domains, figures = _figures(setups[-1])
    for each in figures:
        shared = {
            "dataset": setups[-1].dataset,
            "algorithm": f"{each.method} (published)",
            "kind": "published",
        }
        caveats = [f"copied from {each.paper}", *_caveats(setups)]
        shared |= {"backbone": each.backbone, "caveats": "; ".join(caveats)}
        for target, percent in [*zip(domains, each.domains, strict=False), (None, each.average)]:
            yield shared | {"target": target, "mean": round(percent / 100, 6)}


def _caveats(setups: Sequence[Setup]) -> Iterator[str]:
    if any(setup.differs_from_published for setup in setups):
        yield "Not comparable: the measured runs used a subset or another copy of the benchmark."
    if any(setup.sources for setup in setups):
        yield "Not comparable: the measured runs trained on fewer domains than the papers."


def _figures(setup: Setup) -> tuple[list[str], tuple[Figure, ...]]:
    benchmark = benchmarks.recognise(setup.domains)
    return (sorted(benchmark.counts), FIGURES[benchmark.name]) if benchmark else ([], ())
