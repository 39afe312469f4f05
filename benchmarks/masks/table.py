"""The study's records as tables of paired differences from the refitted head and from the base."""

import pathlib
from collections import defaultdict

import numpy as np

from benchmarks.masks.study import BASE, CONTROL, KIND, ON_A_NEW_SOURCE, VARIANTS, VERSION
from dgjax import storage
from dgjax.experiments.results import scored_places
from dgjax.experiments.statistics import Pair, difference

RECORDS = pathlib.Path(__file__).parent.parent / "results" / "masks"

# By domain and seed: which images were scored, and the share of that cell's bases that got each right.
Cells = dict[str, dict[int, tuple[np.ndarray, np.ndarray]]]


def read(folder: pathlib.Path) -> dict[tuple[str, str], Cells]:
    """The cells of each variant, on "sources" and on "targets"."""
    places, right = {}, defaultdict(list)
    for path in sorted(folder.glob("*.json")):
        record = storage.read_record(path, KIND, VERSION)
        where = "sources" if record["part"] == "sources" else "targets"
        for each in record["outcomes"]:
            cell = each["domain"], record["seed"]
            bits = np.frombuffer(bytes.fromhex(each["correct"]), np.uint8)
            places[cell] = scored_places(record, each["domain"], each["images"])
            right[each["variant"], where, *cell].append(np.unpackbits(bits, count=each["images"]))
    found: dict[tuple[str, str], Cells] = defaultdict(lambda: defaultdict(dict))
    for (variant, where, domain, seed), each_base in right.items():
        found[variant, where][domain][seed] = places[domain, seed], np.mean(each_base, 0)
    return dict(found)


def accuracy(cells: Cells) -> str:
    return f"{100 * np.mean([right.mean() for seeds in cells.values() for _, right in seeds.values()]):.1f}"


def against(ours: Cells, other: Cells) -> str:
    """The mean difference on our seeds, with its interval."""

    def pair(domain: str, seed: int) -> Pair:
        places, right = ours[domain][seed]
        gains = right - other[domain][seed][1]
        return Pair(float(gains.mean()), places, gains)

    mean, low, high, *_ = difference(
        [[pair(domain, seed) for seed in sorted(ours[domain])] for domain in ours]
    )
    assert low is not None and high is not None
    return "-" if ours is other else f"{100 * mean:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def markdown(folder: pathlib.Path = RECORDS) -> str:
    found, tables = read(folder), []
    for where, title in {"sources": "On held-out sources", "targets": "On the targets"}.items():
        rows = [
            [title, "Accuracy, %", "Against the refitted head", "Against ERM", "Seeds"],
            [":--", *["--:"] * 4],
        ]
        for name in (BASE, *VARIANTS, *ON_A_NEW_SOURCE):
            if ours := found.get((name, where)):
                gaps = [against(ours, found[other, where]) for other in (CONTROL, BASE)]
                rows.append([name, accuracy(ours), *gaps, str(min(map(len, ours.values())))])
        tables.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(tables)
