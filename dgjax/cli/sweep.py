"""Trains several algorithms on every target and seed, and compares them. Run it again to resume.

  dgjax sweep --config=configs/folder.py:cpu --config.data.root=DIR --algorithms=erm,swad,dispel
  dgjax sweep --config=configs/dispel_pacs.py --algorithms=coral,dispel:coral --grid=algorithm.tau=0.1,0.5
  dgjax sweep --config=configs/dispel_pacs.py:cpu --grid=data.image_size=64,112 --ablation
  dgjax sweep --config=configs/lrdg_pacs.py --search=18 --halving --ray

A --config.algorithm.NAME or --grid setting goes to each algorithm that has it. A base that is also
swept is the very same model. The exit status is 1 if a run failed; the others still go on.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import pathlib
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dgjax import algorithms
from dgjax.cli import options, process
from dgjax.cli.report import add_selection
from dgjax.config import load_config, run_file
from dgjax.errors import ConfigError, unknown
from dgjax.runtime import storage
from dgjax.runtime.console import duration, log, table
from dgjax.runtime.words import count, one_line

if TYPE_CHECKING:
    from dgjax.experiments.sweep import Job
    from dgjax.training.loop import Options

split_overrides = options.split_overrides
LOCAL = "local"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_training(parser)
    parser.add_argument(
        "--algorithms", metavar="A,B", help="names, or NAME:BASE such as dispel:coral (default: the config's)"
    )
    parser.add_argument(
        "--targets", metavar="A,B", help="default: --config.data.target, or else every domain"
    )
    parser.add_argument("--seeds", metavar="A,B", help="default: --config.seed, or else 0,1,2")
    parser.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="algorithm.NAME=A,B",
        help="values to try, also of data.image_size, data.resize or data.sources; give it again for another "
        "setting, and every combination is tried",
    )
    parser.add_argument(
        "--single-source", action="store_true", help="train on each domain alone, and score on every other"
    )
    parser.add_argument(
        "--search",
        type=int,
        default=1,
        metavar="N",
        help="try the config's settings and N - 1 random draws from each algorithm's own ranges",
    )
    parser.add_argument(
        "--halving", action="store_true", help="stop the draws that are behind on source validation early"
    )
    parser.add_argument(
        "--adapt",
        metavar="N,M",
        help="also score each model after adapting it to the target, with this many labelled images of each "
        "class; 0 is unlabelled",
    )
    add_selection(parser)
    parser.add_argument(
        "--ray",
        nargs="?",
        const=LOCAL,
        metavar="ADDRESS",
        help="train one stage on each device at once: of this machine, or of the Ray cluster at HOST:PORT",
    )
    parser.add_argument(
        "--worker",
        nargs="?",
        const="0/1",
        metavar="I/N",
        help="be one of N commands that share the sweep, each claiming the next stage that is ready",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan and stop")


@contextlib.contextmanager
def surroundings(args: argparse.Namespace) -> Iterator[None]:
    """Starts Ray before a plugin can start JAX, and leaves the accelerators to Ray's workers."""
    if args.ray is None:
        yield
        return
    if args.worker or args.distributed:
        other = "--worker" if args.worker else "--distributed"
        raise ConfigError(
            f"--ray gives each stage one device and shares the stages out itself. Leave {other} out."
        )
    import jax

    from dgjax.experiments import ray_node

    ray_node.check_installed()
    address = None if args.ray == LOCAL else args.ray
    with contextlib.nullcontext() if args.dry_run else ray_node.connected(address):
        jax.config.update("jax_platforms", "cpu")  # not in the environment, which workers inherit
        yield


def run(args: argparse.Namespace) -> tuple[Any, str]:
    overrides = dict(args.overrides)
    workers = _workers(args.worker)
    targets = _axis(args, overrides, "targets", "data.target")
    seeds = _numbers("seeds", _axis(args, overrides, "seeds", "seed")) or [0, 1, 2]
    shots = _numbers("adapt", _words("adapt", args.adapt))
    if args.search < 1:
        raise ConfigError(f"--search must be at least 1, not {args.search}.")
    if args.halving and (args.search < 2 or args.selection != "source"):
        raise ConfigError(
            "--halving stops some draws of a search by their source validation. "
            "Give --search=N with N of at least 2, and no other --selection."
        )
    config = load_config(args.config, {k: v for k, v in overrides.items() if not k.startswith("algorithm.")})
    methods = _methods(args.algorithms)
    running = options.start_training(args)

    from dgjax.experiments import candidates, sweep

    space = candidates.space_of(args.config, methods, overrides, args.grid, args.search, args.plugin)
    if args.single_source:
        space = sweep.from_each_domain(space, seeds[0])
    planner = functools.partial(sweep.plan, space, targets, seeds, args.selection, shots, args.workdir)
    jobs = planner()
    plan, lines = _plan(jobs, args, workers)
    if args.search > 1:
        plan["search"] = {":".join(chain): space.searched(chain) for chain in space.methods}
        for name, each in plan["search"].items():
            drawn, fixed = (", ".join(names) or "nothing" for names in each.values())
            lines.append(f"{name.removesuffix(':erm')}: the search draws {drawn}, and leaves fixed {fixed}.")
    if args.dry_run:
        return {"plan": plan}, "\n".join(lines)
    log.info("%s\n", "\n".join(lines))
    failed = _execute(jobs, planner, running, args)
    args.status = 1 if failed else 0
    entries, paragraphs = _outcome(jobs, len(failed), args)
    failures = [{"run": str(job), "error": failed[job]} for job in jobs if job in failed]
    value = {"plan": plan, "failed": failures, "report": entries}
    return value, "\n\n".join(filter(None, [*paragraphs, config.notice]))


def _execute(
    jobs: Sequence[Job], planner: Callable[[], list[Job]], running: Options, args: argparse.Namespace
) -> dict[Job, str]:
    """Runs the jobs that are not finished. Returns why each failed one did."""
    from dgjax.experiments import halving, schedule, sweep, tensorboard

    workdir = storage.resolve(args.workdir)
    record = sweep.record(jobs, args.workdir, {})
    log.info("Curves: %s", shlex.join(["tensorboard", f"--logdir={workdir / tensorboard.FOLDER}"]))
    work_through: Callable[..., None] = functools.partial(schedule.execute, workdir=workdir, options=running)
    if args.ray is not None:
        from dgjax.experiments.ray_pool import Pool, Setting

        on_worker = functools.partial(_plan_on_worker, args.plugin, planner)
        work_through = Pool(Setting(on_worker, os.getcwd(), str(record), running)).run

    def execute(some: Sequence[Job]) -> dict[Job, str]:
        left = schedule.Schedule(some, workdir, live=sys.stderr.isatty() and not args.worker)
        with contextlib.closing(left.view):
            work_through(left)
        return left.failed

    stopped = halving.halve(jobs, workdir, execute) if args.halving else {}
    if stopped:
        sweep.record(jobs, args.workdir, stopped)
    failed = execute([job for job in jobs if job.stage.key not in stopped])
    tensorboard.copy_all(jobs, workdir)
    return failed


def _plan_on_worker(plugins: Sequence[str], planner: Callable[[], list[Job]]) -> list[Job]:
    process.set_up()
    for plugin in plugins:
        run_file(pathlib.Path(plugin).expanduser())
    process.keep_compilations()
    return planner()


def _words(flag: str, text: str | None) -> list[str]:
    words = list(dict.fromkeys(word.strip() for word in (text or "").split(",") if word.strip()))
    if text is not None and not words:
        raise ConfigError(f"--{flag} is empty. Give values joined by commas, or leave it out.")
    return words


def _axis(args: argparse.Namespace, overrides: dict[str, Any], flag: str, setting: str) -> list[str]:
    """A flag's values, or the one value of the setting that it sweeps."""
    words = _words(flag, getattr(args, flag))
    single = overrides.pop(setting, None)
    if words and single:
        raise ConfigError(f"Give either --{flag} or --config.{setting}, not both.")
    return [str(single)] if single else words


def _numbers(flag: str, words: Sequence[str]) -> list[int]:
    if not all(word.isdecimal() for word in words):
        raise ConfigError(f"--{flag} takes whole numbers, such as 0,1,2, not {','.join(words)!r}.")
    return list(dict.fromkeys(map(int, words)))


def _methods(text: str | None) -> list[str]:
    methods = _words("algorithms", text)
    for name in (name for method in methods for name in method.split(":", 1)):
        if name not in algorithms.names():
            raise ConfigError(unknown("algorithm", name, algorithms.names()))
    return methods


def _workers(text: str | None) -> int:
    if text is None:
        return 1
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ConfigError(f"--worker takes I/N with I from 0 to N - 1, such as 0/4, not {text!r}.")
    return int(match[2])


def _plan(jobs: Sequence[Job], args: argparse.Namespace, workers: int) -> tuple[dict[str, Any], list[str]]:
    from dgjax.experiments import costs, halving, records, results

    workdir = storage.resolve(args.workdir)
    earlier = results.planned(workdir) if args.halving else {}
    going = [job for job in jobs if not earlier.get(job.result, {}).get("stopped")]
    timed = args.ray is None  # or other devices will do the work
    stages = costs.costs_of(going, timed, halving.expected_shares(going) if args.halving else {})
    runs = [job for job in jobs if job.kind == records.RESULTS]
    plan: dict[str, Any] = {
        "runs": len(jobs),
        "folds": len(jobs) - len(runs),
        "finished": sum(job.finished(workdir) for job in going),
        "stopped": len(jobs) - len(going),
        "targets": sorted({each.name for job in runs for each in job.data.targets}),
        "seeds": sorted({job.data.seed for job in jobs}),
        "stages": stages,
        "seconds": round(sum(each["seconds"] for each in stages.values()) / workers) if timed else None,
    }
    counts = [f"{plan[kind]} {kind}" for kind in ("folds", "finished", "stopped") if plan[kind]]
    heading = f"Plan: {', '.join([count(len(jobs), 'run'), *counts])}."
    heading += f" Targets: {', '.join(plan['targets'])}. Seeds: {', '.join(map(str, plan['seeds']))}."
    rows: list[list[Any]] = [["stage", "needed", "shared", "finished", "time left"]]
    for name, each in stages.items():
        left = duration(each["seconds"]) if timed else "-"
        rows.append([name, each["stages"], each["shared"], each["finished"], left])
    lines = [heading, table(rows)]
    if timed:
        where = f"on {workers} workers like this one" if workers > 1 else "here"
        lines.append(f"Roughly {duration(plan['seconds'])} {where}, if the machine is otherwise idle.")
    return plan, lines


def _outcome(jobs: Sequence[Job], failed: int, args: argparse.Namespace) -> tuple[Any, list[str]]:
    from dgjax.experiments import records, results, run
    from dgjax.experiments.report import document, formats, summary

    workdir = storage.resolve(args.workdir)
    runs = [job for job in jobs if job.kind == records.RESULTS]
    bases = [f"{job.kind}/{run.result_name(base, job.data)}" for job in runs for base in run.bases(job.stage)]
    own = results.read_runs(workdir, dict.fromkeys([*(job.result for job in runs), *bases]))
    report = summary.summarise(own, args.selection, args.ablation)
    entries = formats.as_json(report)
    paragraphs = [formats.text(document.whole(report))]
    if commands := list(_chosen_commands(entries, jobs)):
        paragraphs.append(
            "\n".join(["The chosen settings. Each command prints its model's folder:", *commands])
        )
    if failed:
        paragraphs.append(f"{failed} of the runs failed. The same command tries them again.")
    page = ["dgjax", "report", args.workdir, "--out=report.html"]
    if args.selection != "source":
        page.append(f"--selection={args.selection}")
    if args.ablation:
        page.append("--ablation")
    paragraphs.append(f"Models are in {workdir / 'stages'}, and --json names each.")
    return entries, [*paragraphs, f"For a page with curves: {shlex.join(page)}"]


def _chosen_commands(entries: Sequence[dict[str, Any]], jobs: Sequence[Job]) -> Iterator[str]:
    # A base that was not asked for, or an adaptation, has no command of its own.
    swept = {job.method for job in jobs if job.shots is None}
    for entry in entries:
        for choice in entry["chosen"]:
            if entry["algorithm"] in swept and choice["candidates"] > 1:
                yield one_line(f"# {entry['algorithm']} on {entry['target']}, seed {choice['seed']}")
                yield choice["command"]
