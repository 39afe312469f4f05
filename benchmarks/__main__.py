"""Runs dgjax and plain PyTorch on the same work in turn, and prints speeds, ratios and peak memory."""

import argparse
import fnmatch
import importlib.metadata
import importlib.util
import os
import statistics
import sys
from typing import Any

from benchmarks.measure import machine, measure, process
from benchmarks.rows import all_rows
from dgjax.errors import unknown
from dgjax.runtime import console, storage
from dgjax.runtime.huge_pages import restart_with_huge_pages

HEADER = ("work", "side", "images/s", "slowest", "fastest", "dgjax is", "peak GB", "first call, s")


def lines(name: str, result: dict[str, Any]) -> list[tuple[str, ...]]:
    """One line for each side. A ratio above 1 means that dgjax is faster."""
    if not result["sides"]:
        return [(name, "not measured", *[""] * (len(HEADER) - 2))]
    ours = statistics.median(next(iter(result["sides"].values()))["seconds"])
    table: list[tuple[str, ...]] = []
    for side, found in result["sides"].items():
        seconds = found["seconds"]
        middle = statistics.median(seconds)
        first = (found["warm_up_seconds"] + seconds)[0]
        rates = (f"{result['images'] / s:.1f}" for s in (middle, max(seconds), min(seconds)))
        ratio = f"{middle / ours:.2f}x" if table else ""
        label = "" if table else name
        table.append((label, side, *rates, ratio, f"{found['peak_bytes'] / 1e9:.1f}", f"{first:.1f}"))
    return table


def parse(names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help=f"names or patterns: {', '.join(names)}")
    parser.add_argument("--repeats", type=int, help="timed calls for each side")
    parser.add_argument("--json", metavar="FILE", help="also save every timing, after each row")
    args = parser.parse_args()
    for pattern in args.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(unknown("row", pattern, names))
    if args.repeats is not None and args.repeats < 1:
        parser.error("--repeats must be at least 1.")
    if not all(map(importlib.util.find_spec, ("torch", "timm"))):
        parser.error("The baselines need PyTorch and timm: pip install -e '.[torch]'.")
    args.rows = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in args.rows)]
    return args


def main() -> None:
    rows = all_rows()
    args = parse(list(rows))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The sides share the GPU.
    with process() as worker:
        record: dict[str, Any] = {"machine": worker.submit(machine).result(), "rows": {}}
    for name in args.rows:
        print(f"Measuring {name}", file=sys.stderr)
        possible = rows[name].device in (None, record["machine"]["device"])
        sides = measure(rows[name], args.repeats or rows[name].repeats) if possible else {}
        record["rows"][name] = {"images": rows[name].images, "sides": sides}
        if args.json:
            storage.write_record(args.json, "benchmark", 1, record)
    print(", ".join(f"{key}: {value}" for key, value in record["machine"].items()))
    print(console.table([HEADER, *(line for item in record["rows"].items() for line in lines(*item))]))


if __name__ == "__main__":
    restart_with_huge_pages()  # As the dgjax command does. PyTorch's processes inherit them too.
    main()
