"""Options that several verbs share."""

from __future__ import annotations

import argparse
import functools
import re
from typing import TYPE_CHECKING, Any

from dgjax.cli import process
from dgjax.config import Text
from dgjax.errors import ConfigError

if TYPE_CHECKING:
    from dgjax.data import Images
    from dgjax.model import Model
    from dgjax.training.loop import Options


def split_overrides(argv: list[str]) -> tuple[list[str], dict[str, Text]]:
    """Takes out `--config.NAME=VALUE`, `--config.NAME VALUE`, and the switches `--[no]config.NAME`.

    `--class-map` and `--group-pattern` stand for the data's settings of those names.
    """
    rest, overrides, words = [], {}, list(argv)
    while words:
        word = re.sub(r"^--(class|group)-(map|pattern)\b", r"--config.data.\1_\2", words.pop(0))
        if not (match := re.fullmatch(r"--(no)?config\.([^=]+)(?:=(.*))?", word, re.DOTALL)):
            rest.append(word)
            continue
        negated, name, value = match.groups()
        if negated and value is not None:
            raise ConfigError(f"--noconfig.{name} takes no value. Write --config.{name}={value}.")
        if value is None:
            follows = not negated and words and not words[0].startswith("--")
            value = words.pop(0) if follows else str(not negated)
        overrides[name] = Text(value)
    return rest, overrides


def add_training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE.py[:CHOICES]",
        help="the choices are cpu or short, algorithm=NAME, base=NAME and backbone=NAME, joined by commas; "
        "set any value with --config.NAME=VALUE, such as --config.algorithm.lr=1e-4; --class-map and "
        "--group-pattern are as in `dgjax data`",
    )
    parser.add_argument("--workdir", default="runs", help="where stages and results are kept (default: runs)")
    parser.add_argument("--checkpoint-seconds", type=float, default=15.0, metavar="S", help="default: 15")
    parser.add_argument("--shard-state", action="store_true", help="slice weights and optimiser over devices")
    parser.add_argument(
        "--distributed",
        nargs="?",
        const="auto",
        metavar="HOST:PORT,COUNT,INDEX",
        help="join other hosts: found by JAX on Cloud TPU and Slurm, or else by the coordinator's address, "
        "the number of processes and this one's index",
    )


def start_training(args: argparse.Namespace) -> Options:
    """Joins the other hosts, if there are any. It must run before anything uses a device."""
    if not args.checkpoint_seconds >= 0:
        raise ConfigError(f"--checkpoint-seconds must be at least 0, not {args.checkpoint_seconds}.")
    if args.distributed:
        _join(args.distributed)
    process.keep_compilations()
    from dgjax.training.loop import Options

    return Options(args.checkpoint_seconds, args.shard_state)


def _join(cluster: str) -> None:
    import jax

    from dgjax.runtime.console import log

    match = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", cluster)
    if cluster != "auto" and not (match and int(match[3]) < int(match[2])):
        raise ConfigError(
            f"--distributed takes HOST:PORT,COUNT,INDEX with INDEX below COUNT, not {cluster!r}."
        )
    jax.config.update("jax_enable_preemption_service", False)  # the loop answers SIGTERM itself
    # A host that fails alone waits this long for the others, which are waiting for it. Then all stop.
    join = functools.partial(jax.distributed.initialize, shutdown_timeout_seconds=60)
    try:
        if match:
            address, count, index = match[1], int(match[2]), int(match[3])
            join(
                address, count, index, cluster_detection_method="deactivate", coordinator_bind_address=address
            )
        else:
            join()
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot join the other hosts: {error} Give --distributed=HOST:PORT,COUNT,INDEX."
        ) from error
    if jax.process_index():
        log.setLevel("WARNING")


_READING = {
    "lists": ("PATH", "a list or table, or a folder of them, that says which images to use"),
    "class_map": (
        "OLD=NEW,…",
        "rename, merge or drop classes, as in Grass=grassland,Other= (or a file of pairs)",
    ),
    "group_pattern": ("REGEX", "what captures the patient or clip in an image's name or path, or none"),
    "path_column": ("NAME", "the column of paths, or a pattern of columns such as {site}/{number}.png"),
    "label_column": ("NAME", "the column of labels, or none if the folders give the classes"),
    "domain_column": ("NAME", "the column of domains, or none"),
    "split_column": ("NAME", "the column of the data's own split, or none"),
    "group_column": ("NAME", "the column of patients or objects, a pattern such as {farm}_{animal}, or none"),
    "split_names": ("VALUE=PART,…", "what the split's values mean, such as 0=train,1=val,2=test,3=skip"),
    "encoding": ("NAME", "the encoding of the text, such as cp932 (default: UTF-8, or UTF-16 with its mark)"),
}
_SWITCHES = {
    "--skip-unreadable": ("skip_unreadable", True, "leave out files that cannot be read"),
    "--groups-per-domain": ("groups_per_domain", True, "patient 1 of one domain is not that of another"),
    "--no-find-copies": ("find_copies", False, "take only files with the same bytes for copies"),
}


def add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the data")
    for name, (metavar, text) in _READING.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
    for flag, (name, value, text) in _SWITCHES.items():
        group.add_argument(flag, dest=name, action="store_const", const=value, help=text)


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    names = [*_READING, *(name for name, _, _ in _SWITCHES.values())]
    return {name: getattr(args, name) for name in names if getattr(args, name) not in (None, "")}


def reading_flags(args: argparse.Namespace) -> list[str]:
    """The same, as the next command takes them."""
    given = reading_options(args)
    switches = [flag for flag, (name, _, _) in _SWITCHES.items() if name in given]
    return [f"--{name.replace('_', '-')}={given[name]}" for name in _READING if name in given] + switches


def load_labelled(args: argparse.Namespace, model: Model) -> tuple[Images, ...]:
    from dgjax.data import load_images

    spec = model.spec
    return load_images(args.path, classes=spec.classes, pixel_range=spec.pixel_range, **reading_options(args))


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a saved model's folder")


def add_context(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--context", metavar="PATH", help="unlabelled images of the new domain, for DA-ERM")


def add_max_error(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-error",
        type=float,
        metavar="SHARE",
        help="abstain below the probability that kept errors to this share on the site's labels, or else on "
        "held-out sources, where it is no promise for a new site (default: 0.05)",
    )


def load_model(args: argparse.Namespace) -> Model:
    from dgjax.model.saving import load

    process.keep_compilations()
    return load(args.model)
