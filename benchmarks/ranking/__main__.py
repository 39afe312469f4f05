"""Runs every method on each domain in turn, and keeps a record of each run. Run it again to resume."""

import argparse
import itertools
import pathlib
import time
from typing import Any

from benchmarks import program
from benchmarks.ranking import tables
from dgjax.config import Config, load_config
from dgjax.data import load_images
from dgjax.experiments.run import run
from dgjax.runtime import storage
from dgjax.training.loop import Options

CONFIG = pathlib.Path(__file__).with_name("config.py")
KEPT = ("accuracy", "validation_accuracy", "settings", "protocol", "data", "model_sha256", "hardware")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.ranking", description=__doc__)
    parser.add_argument("data", nargs="+", type=pathlib.Path, help="folders of <domain>/<class>/<image>")
    parser.add_argument(
        "--methods", nargs="+", choices=tables.METHODS, default=tables.METHODS, metavar="NAME"
    )
    parser.add_argument("--targets", nargs="+", help="default: every domain")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--workdir", default="runs")
    parser.add_argument("--records", type=pathlib.Path, default=tables.RECORDS)
    return parser.parse_args(argv)


def config_of(method: str, root: pathlib.Path, target: str, seed: int) -> Config:
    given: dict[str, Any] = {"seed": seed, "data.root": str(root), "data.target": target}
    name, changes = tables.CONTROLS.get(method, (method, {}))
    return load_config(f"{CONFIG}:algorithm={name}", given | changes)


def measure(config: Config, workdir: str) -> dict[str, Any]:
    """The time is the processor's, on all cores, when the run was first made in `workdir`.

    It leaves out any earlier stage that was there already.
    """
    data = config.data()
    start = time.process_time()
    result = run(config.algorithm(), data, workdir, Options(checkpoint_seconds=600))
    timed = pathlib.Path(workdir, "timings", f"{result['stage']}.json")
    if not timed.exists():
        storage.write_record(timed, "timing", 1, {"seconds": round(time.process_time() - start, 1)})
    return program.record_of(result, KEPT) | {"seconds": storage.read_record(timed, "timing", 1)["seconds"]}


def record(method: str, root: pathlib.Path, target: str, seed: int, args: argparse.Namespace) -> None:
    def path(name: str) -> pathlib.Path:
        return args.records / root.name / name / f"{target}-{seed}.json"

    if path(method).exists():
        return
    erm = measure(config_of("erm", root, target, seed), args.workdir)
    if not path("erm").exists():
        storage.write_record(path("erm"), "ranking", tables.VERSION, erm)
    recorded = storage.read_record(path("erm"), "ranking", tables.VERSION)
    for name in (tables.BUILT_ON.get(method, "erm"), method):  # a base goes first, to be timed on its own
        if name != "erm":
            found = program.paired(measure(config_of(name, root, target, seed), args.workdir), erm, recorded)
            if not path(name).exists():
                storage.write_record(path(name), "ranking", tables.VERSION, found)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    for seed, root in itertools.product(args.seeds, args.data):
        targets = [each.name for each in load_images(root) if not args.targets or each.name in args.targets]
        for target, method in itertools.product(targets, args.methods):
            record(method, root, target, seed, args)


if __name__ == "__main__":
    program.start(main)
