"""Checks an accelerator's numerics, times it against PyTorch, and compares ERM, DISPEL and LRDG on it.

Run the same command again to resume. It needs no network if the weights are files. For the papers' own
comparison alone: --minutes=25 --jobs=6 --parts comparison
"""

import argparse
import dataclasses
import os
import sys
import time
from typing import Any

from benchmarks.accelerator import agreement, comparison, footprints, speed, tables
from benchmarks.accelerator.papers import Setup
from benchmarks.accelerator.workers import pool
from benchmarks.measure import machine
from dgjax.cli import process
from dgjax.errors import ConfigError
from dgjax.runtime import console, storage

VERSION = 1
PARTS: dict[str, Any] = {
    "agreement": agreement,
    "speed": speed,
    "memory": footprints,
    "comparison": comparison,
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerator", description=__doc__)
    add = parser.add_argument
    add("data", help="PACS, or any folder of <domain>/<class>/<image>")
    add("--minutes", type=float, required=True, help="the comparison is sized to end about then")
    add("--out", default="runs/accelerator", help="the folder for record.json and the runs")
    add("--lists", help="PACS's official split lists, for LRDG. Without them, a split of their sizes")
    add("--resnet18", default="microsoft/resnet-18", help="a hub id or a file")
    add("--resnet50", default="timm/resnet50.tv_in1k", help="a hub id or a file")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--jobs", type=int, default=1, help="processes that share the GPU. Allow 12 GB for each")
    add("--tiny", action="store_true", help="a few small cases, to try the command itself")
    args = parser.parse_args(argv)
    if args.jobs < 1 or not 0 < args.minutes < float("inf"):
        parser.error("--jobs must be at least 1, and --minutes above 0.")
    return args


def open_record(path: str, setup: Setup) -> dict[str, Any]:
    """A new record, or the one that this setup began on this kind of machine."""
    inputs = setup.identity()
    with pool(1) as worker:
        about = {"machine": worker.submit(machine).result(), "inputs": inputs}
    if not os.path.exists(path):
        return about
    record = storage.read_record(path, "accelerator", VERSION)
    if (
        record["inputs"] != about["inputs"]
        or record["machine"]["device_kind"] != about["machine"]["device_kind"]
    ):
        raise ConfigError(f"{path} was measured with other data, weights or hardware. Choose another --out.")
    return record


def measure(args: argparse.Namespace) -> dict[str, Any]:
    end = time.monotonic() + 60 * args.minutes
    path = os.path.join(args.out, "record.json")
    setup = Setup(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Setup)})
    record = open_record(path, setup)
    for part in (part for part in PARTS if part in args.parts):
        names = PARTS[part].names(setup)
        found = record.setdefault(part, {})
        more: list[Any] = []
        if part == "comparison":
            planned = comparison.lengths(setup, record.get("speed", {}), end - time.monotonic())
            more = [args.out, record.setdefault("steps", planned)]
        storage.write_record(path, "accelerator", VERSION, record)
        left = [name for name in names if name not in found or "error" in found[name]]
        for name, result in PARTS[part].measure(setup, left, args.jobs, *more):
            found[name] = result
            storage.write_record(path, "accelerator", VERSION, record)
            print(f"{part}: {name} ({len(found)} of {len(names)})", file=sys.stderr, flush=True)
    return record


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if the device disagrees with the CPU, and 2 for a mistake in the arguments."""
    return process.exit_status(lambda: _report(parse(argv)))


def _report(args: argparse.Namespace) -> int:
    record = measure(args)
    print("\n\n".join(map(console.table, tables.of(record, args.out).values())))
    return 0 if all(case["agrees"] for case in record.get("agreement", {}).values()) else 1


if __name__ == "__main__":
    sys.exit(main())
