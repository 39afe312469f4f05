"""One random search of ERM, three ways: with halving, in full, and in PyTorch with a process for each run.

    python -m benchmarks.halving RSSCN7 --target=scale1 --json benchmarks/results/halving.json

It is ResNet-18 at 112 px under the cpu preset, and each of dgjax's sides compiles afresh. PyTorch does the
same arithmetic from random weights, so it gives a time and no accuracy. `demo` is a search that is small
enough for compiling to matter.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from typing import Any

from benchmarks import measure
from benchmarks.rows.sweep import torch_process
from dgjax.runtime import console, storage
from dgjax.runtime.huge_pages import restart_with_huge_pages

DEMO = ["--config=configs/demo.py", "--algorithms=erm,coral,mixup", "--search=6", "--targets=screen"]
Side = dict[str, Any]


def sweep(arguments: list[str]) -> Side:
    """Runs in a process of its own. Compiling includes tracing and lowering."""
    start = time.perf_counter()
    import jax

    from dgjax.main import main

    spans = []
    jax.monitoring.register_event_time_span_listener(lambda event, *span, **_: spans.append(span))
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as workdir, contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["sweep", *arguments, "--seeds=0", f"--workdir={workdir}", "--json", "--quiet"]) == 0
    entry = json.loads(printed.getvalue())["report"][0]
    (chosen,) = (each for each in entry["candidates"] if each["chosen"])
    times = {"seconds": time.perf_counter() - start, "compiling": covered(spans)}
    return times | {"chosen": chosen, "candidates": entry["candidates"]}


def covered(spans: list[tuple[float, ...]]) -> float:
    """The time in any of the spans, which may lie within each other."""
    total = 0.0
    reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def in_a_process(arguments: list[str]) -> Side:
    with measure.process() as worker:
        return worker.submit(sweep, arguments).result()


def in_torch(args: argparse.Namespace, candidates: list[dict[str, Any]]) -> Side:
    start = time.perf_counter()
    for candidate in candidates:
        drawn = {name: candidate["settings"][name] for name in ("lr", "weight_decay")}
        torch_process(
            root=args.data, target=args.target, steps=args.steps, eval_every=args.steps // 3, **drawn
        )
    return {"seconds": time.perf_counter() - start}


def table(sides: dict[str, Side]) -> list[list[str]]:
    rows = [["Search", "Minutes", "Times halving's", "Compiling, %", "Chosen draw", "Source validation, %"]]
    rows[0].append("Target, %")
    for name, side in sides.items():
        ratio = "" if name == "demo" else f"{side['seconds'] / sides['halving']['seconds']:.2f}"
        row = [name, f"{side['seconds'] / 60:.1f}", ratio]
        row.append(f"{100 * side['compiling'] / side['seconds']:.0f}" if "compiling" in side else "")
        if chosen := name != "demo" and side.get("chosen"):
            row += [str(chosen["draw"]), f"{100 * chosen['score']:.1f}", f"{100 * chosen['accuracy']:.1f}"]
        rows.append(row + [""] * (len(rows[0]) - len(row)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.halving", description=__doc__)
    parser.add_argument("data", type=lambda path: str(storage.resolve(path)), help="<domain>/<class>/<image>")
    parser.add_argument("--target", required=True)
    parser.add_argument("--search", type=int, default=9)
    parser.add_argument("--steps", type=int, default=90)
    parser.add_argument("--json", metavar="FILE", help="also save the figures")
    args = parser.parse_args()
    search = ["--config=configs/folder.py:cpu,algorithm=erm", f"--config.data.root={args.data}"]
    search += [
        f"--targets={args.target}",
        f"--search={args.search}",
        f"--config.algorithm.steps={args.steps}",
    ]
    search.append(f"--config.algorithm.eval_every={args.steps // 3}")
    sides = {"halving": in_a_process([*search, "--halving"]), "full": in_a_process(search)}
    sides["PyTorch"] = in_torch(args, sides["full"]["candidates"])
    sides["demo"] = in_a_process(DEMO)
    print(console.table(table(sides)))
    if args.json:
        about = {"machine": measure.machine(), "dataset": storage.resolve(args.data).name}
        about |= {name: getattr(args, name) for name in ("target", "search", "steps")}
        storage.write_record(args.json, "halving_benchmark", 1, about | {"sides": sides})


if __name__ == "__main__":
    restart_with_huge_pages()
    main()
