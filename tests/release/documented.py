"""Prints the flags, arguments and settings that the docs show. `documented.json` is commit 52793d3's."""

import argparse
import dataclasses
import inspect
import json
import pkgutil
from unittest import mock

import dgjax
from dgjax import algorithms, main

# Beside `dgjax.__all__` and the algorithms.
NAMES = """algorithms.register algorithms.cross_entropy algorithms.Loss algorithms.Supervised
    algorithms.DomainSpecific algorithms.LogUniform algorithms.OneOf algorithms.Uniform data.Data
    data.load_images errors.ConfigError errors.DataError errors.StorageError errors.TrainingError
    errors.WeightsError nets.ops.stock presets.assemble presets.choose"""


def flags(verb):
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        main.parse([verb, "--"])
    return sorted(flag for action in parse_args.call_args.args[0]._actions for flag in action.option_strings)


def arguments(name):
    """An algorithm's settings, or a function's arguments. One that must be named ends in a colon."""
    value = pkgutil.resolve_name(f"dgjax.{name}")
    if dataclasses.is_dataclass(value) and hasattr(value, "revision"):
        return [f"{each.name}:" for each in dataclasses.fields(value)]
    if name.endswith("Error") or name in ("Model", "data.Data", "presets.choose"):  # no signature is shown
        return []
    parameters = inspect.signature(value).parameters.values()
    named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
    return [f"{each.name}:" if each.kind == each.KEYWORD_ONLY else each.name for each in named]


if __name__ == "__main__":
    methods = [f"algorithms.{algorithms.get(name).__name__}" for name in algorithms.CLASSES]
    record = {
        "flags": {verb: " ".join(flags(verb)) for verb in main.VERBS},
        "names": {name: " ".join(arguments(name)) for name in [*dgjax.__all__, *NAMES.split(), *methods]},
    }
    print(json.dumps(record, indent=1))
