"""The study's records as one table of paired differences from the refitted head."""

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


def against(ours: Cells, control: Cells) -> list[str]:
    """Our accuracy, and the difference from the control on our seeds, with its interval."""

    def pair(domain: str, seed: int) -> Pair:
        places, right = ours[domain][seed]
        gains = right - control[domain][seed][1]
        return Pair(float(gains.mean()), places, gains)

    accuracy = np.mean([right.mean() for seeds in ours.values() for _, right in seeds.values()])
    mean, low, high, *_ = difference(
        [[pair(domain, seed) for seed in sorted(ours[domain])] for domain in ours]
    )
    assert low is not None and high is not None
    gap = "-" if ours is control else f"{100 * mean:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
    return [f"{100 * accuracy:.1f}", gap]


def markdown(folder: pathlib.Path = RECORDS) -> str:
    found = read(folder)
    rows = [["", "Held-out sources, %", "Against the control", "Targets, %", "Against the control", "Seeds"]]
    rows.append([":--", *["--:"] * 5])
    for name in (BASE, *VARIANTS, *ON_A_NEW_SOURCE):
        row = [name]
        for where in ("sources", "targets"):
            row += against(found[name, where], found[CONTROL, where]) if (name, where) in found else ["-"] * 2
        rows.append([*row, str(min(map(len, found[name, "targets"].values())))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
