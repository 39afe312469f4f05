"""Trains several algorithms on every target and seed, and compares them. Run it again to resume.

  dgjax sweep --config=configs/folder.py:cpu --config.data.root=DIR --algorithms=erm,swad,dispel
  dgjax sweep --config=configs/dispel_pacs.py --algorithms=coral,dispel:coral --grid=algorithm.tau=0.1,0.5
  dgjax sweep --config=configs/dispel_pacs.py:cpu --grid=data.image_size=64,112 --ablation
  dgjax sweep --config=configs/lrdg_pacs.py --search=10 --selection=leave-one-out --ray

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
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dgjax import algorithms
from dgjax.cli import options, process
from dgjax.cli.report import add_selection
from dgjax.config import load_config, run_file
from dgjax.errors import ConfigError, unknown
from dgjax.runtime.console import duration, log, table
from dgjax.runtime.words import count, one_line

if TYPE_CHECKING:
    from etils import epath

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
        "--adapt",
        metavar="N,M",
        help="also score each model after adapting it to the target, with so many labelled images of each "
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
        raise ConfigError(f"--ray gives each stage one device and deals them out itself. Leave {other} out.")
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
    config = load_config(args.config, {k: v for k, v in overrides.items() if not k.startswith("algorithm.")})
    methods = _methods(args.algorithms)
    running = options.start_training(args)

    from dgjax.experiments import candidates, sweep
    from dgjax.runtime import storage

    workdir = storage.resolve(args.workdir)
    space = candidates.space_of(args.config, methods, overrides, args.grid, args.search, args.plugin)
    if args.single_source:
        space = sweep.from_each_domain(space, seeds[0])
    jobs = sweep.with_adaptation(sweep.plan(space, targets, seeds, args.selection, workdir), shots)
    plan, text = _plan(jobs, workdir, None if args.ray else workers)
    if args.search > 1:
        plan["search"] = {":".join(chain): space.searched(chain) for chain in space.methods}
        text += "".join(
            f"\n{name.removesuffix(':erm')}: the search draws {', '.join(each['drawn']) or 'nothing'}, "
            f"and leaves fixed {', '.join(each['fixed']) or 'nothing'}."
            for name, each in plan["search"].items()
        )
    if args.dry_run:
        return {"plan": plan}, text
    log.info("%s\n", text)
    failed = _execute(jobs, workdir, running, args)
    args.status = 1 if failed else 0
    value, paragraphs = _outcome(jobs, failed, workdir, args)
    return {"plan": plan} | value, "\n\n".join(filter(None, [*paragraphs, config.notice]))


def _execute(
    jobs: Sequence[Job], workdir: epath.Path, running: Options, args: argparse.Namespace
) -> dict[Job, str]:
    """Runs the jobs that are not finished. Returns why each failed one did."""
    from dgjax.experiments import schedule, sweep, tensorboard

    record = sweep.record(jobs, workdir, args.workdir)
    log.info("Curves: %s", shlex.join(["tensorboard", f"--logdir={workdir / tensorboard.FOLDER}"]))
    left = schedule.Schedule(jobs, workdir, live=sys.stderr.isatty() and not args.worker)
    with contextlib.closing(left.view):
        if args.ray is None:
            schedule.execute(left, workdir, running)
        else:
            from dgjax.experiments.ray_pool import Pool, Setting

            prepare = functools.partial(_prepare_worker, args.plugin)
            Pool(left, Setting(prepare, os.getcwd(), str(workdir), str(record), running)).run()
    tensorboard.copy_all(jobs, workdir)
    return {job: left.failed[job] for job in jobs if job in left.failed}


def _prepare_worker(plugins: Sequence[str]) -> None:
    process.set_up()
    for plugin in plugins:
        run_file(pathlib.Path(plugin).expanduser())
    process.keep_compilations()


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


def _plan(jobs: Sequence[Job], workdir: epath.Path, workers: int | None) -> tuple[dict[str, Any], str]:
    """With `workers` unknown, other devices will do the work, so there is nothing to time here."""
    from dgjax.experiments import costs, records

    stages = costs.costs_of(jobs) if workers else costs.counts_of(jobs)
    finished = sum(job.finished(workdir) for job in jobs)
    folds = sum(job.kind == records.FOLDS for job in jobs)
    targets = sorted({each.name for job in jobs if job.kind != records.FOLDS for each in job.data.targets})
    seeds = sorted({job.data.seed for job in jobs})
    rows: list[list[Any]] = [["stage", "needed", "shared", "finished"]]
    rows += [[name, each["stages"], each["shared"], each["finished"]] for name, each in stages.items()]
    seconds = None
    estimate = []
    if workers:
        rows[0].append("time left")
        for row, each in zip(rows[1:], stages.values(), strict=True):
            row.append(duration(each["seconds"]))
        seconds = round(sum(each["seconds"] for each in stages.values()) / workers)
        where = f"on {workers} workers like this one" if workers > 1 else "here"
        estimate = [
            f"Roughly {duration(seconds)} {where}, with compiling and scoring, "
            "if the machine is otherwise idle."
        ]
    of_folds = f" ({folds} of them folds)" if folds else ""
    heading = (
        f"Plan: {count(len(jobs), 'run')}{of_folds}, {finished} finished. "
        f"Targets: {', '.join(targets)}. Seeds: {', '.join(map(str, seeds))}."
    )
    value = {"runs": len(jobs), "folds": folds, "finished": finished, "targets": targets, "seeds": seeds}
    return value | {"stages": stages, "seconds": seconds}, "\n".join([heading, table(rows), *estimate])


def _outcome(
    jobs: Sequence[Job], failed: dict[Job, str], workdir: epath.Path, args: argparse.Namespace
) -> tuple[dict[str, Any], list[str]]:
    from dgjax.experiments import results, sweep
    from dgjax.experiments.report import document, formats, summary

    runs = results.read_runs(workdir, sweep.result_names(jobs))
    report = summary.summarise(runs, args.selection, args.ablation)
    entries = formats.as_json(report)
    paragraphs = [formats.text(document.whole(report))]
    commands = list(_chosen_commands(entries, jobs))
    if commands:
        heading = "The chosen settings. Each command prints its model's folder:"
        paragraphs.append("\n".join([heading, *commands]))
    if failed:
        paragraphs.append(f"{len(failed)} of the runs failed. The same command tries them again.")
    page = ["dgjax", "report", args.workdir]
    if args.selection != "source":
        page.append(f"--selection={args.selection}")
    if args.ablation:
        page.append("--ablation")
    paragraphs.append(
        f"Models are in {workdir / 'stages'}, and --json names each. "
        f"For a page with curves: {shlex.join(page)} --out=report.html"
    )
    failures = [{"run": str(job), "error": error} for job, error in failed.items()]
    return {"failed": failures, "report": entries}, paragraphs


def _chosen_commands(entries: Sequence[dict[str, Any]], jobs: Sequence[Job]) -> Iterator[str]:
    # A base that was not asked for, or an adaptation, has no command of its own.
    swept = {job.method for job in jobs if job.shots is None}
    for entry in entries:
        for choice in entry["chosen"]:
            if entry["algorithm"] in swept and choice["candidates"] > 1:
                yield one_line(f"# {entry['algorithm']} on {entry['target']}, seed {choice['seed']}")
                yield choice["command"]
