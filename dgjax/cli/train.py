"""Trains a model on the source domains and scores it on the unseen one. Run it again to resume."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from dgjax.cli import options
from dgjax.config import load_config
from dgjax.runtime.console import table

split_overrides = options.split_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_training(parser)
    parser.add_argument("--print-config", action="store_true", help="list every setting and stop")


def run(args: argparse.Namespace) -> tuple[Any, str]:
    config = load_config(args.config, args.overrides)
    running = options.start_training(args)
    algorithm = config.algorithm()

    from dgjax.algorithms.core.interface import setting_types
    from dgjax.experiments import run as experiment
    from dgjax.training.keys.graph import describe

    if args.print_config:
        every = dict.fromkeys(["name", *setting_types(type(algorithm))]) | describe(algorithm)
        resolved = {"seed": config.seed, "data": config.data_options, "algorithm": every}
        return resolved, json.dumps(resolved, indent=2)
    result = experiment.run(algorithm, config.data(), args.workdir, running)
    notice = {"notice": config.notice} if config.notice else {}
    return result | notice, "\n\n".join([*_paragraphs(result), *notice.values()])


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def _paragraphs(result: dict[str, Any]) -> list[str]:
    from dgjax.model.card import estimate_sentences

    title = f"{result['dataset']}, {result['protocol']} protocol, seed {result['seed']}"
    paragraphs = [f"{title}: trained on {', '.join(result['sources'])}"]
    for heading, rows in result["tables"].items():
        cells = [[f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row] for row in rows]
        paragraphs.append(f"{heading}\n{table(cells)}")
    return [*paragraphs, table(_accuracies(result)), *estimate_sentences(result), "\n".join(_remarks(result))]


def _accuracies(result: dict[str, Any]) -> list[list[str]]:
    unseen = f"unseen {result['target']} ({result['images']:,} images)" if result["target"] else "no target"
    rows = [["", "source validation", unseen]]
    if "base_accuracy" in result:
        base = (result["base_stage"] or "model").rsplit("-", 1)[0]
        rows.append(
            [
                f"{base} (base)",
                _percent(result["base_validation_accuracy"]),
                _percent(result["base_accuracy"]),
            ]
        )
    rows.append([result["algorithm"], _percent(result["validation_accuracy"]), _percent(result["accuracy"])])
    if len(result["targets"]) > 1:
        rows += [[f"  on {name}", "", _percent(each["accuracy"])] for name, each in result["targets"].items()]
    return rows


def _remarks(result: dict[str, Any]) -> Iterator[str]:
    for name, scores in result["targets"].items():
        yield " ".join(_about_target(name, scores))
    if result.get("unknown_sources"):
        yield "The base's sources are unknown, so it may have seen the target."
    yield from _about_mask(result)
    if result["uses_target"]:
        yield f"This result uses the target: {result['uses_target']}."
    step = f" (step {result['selected_step']} of {result['steps']})" if result["steps"] else ""
    yield f"Model{step}: {result['model']}"


def _about_target(name: str, scores: dict[str, Any]) -> Iterator[str]:
    yield f"On {name}, balanced accuracy is {_percent(scores['balanced_accuracy'])},"
    yield f"and always guessing the commonest class scores {_percent(scores['guessing_accuracy'])}."
    if scores["accuracy"] <= scores["guessing_accuracy"] < 1:
        yield "The model does no better."
    if kept_out := scores.get("kept_out"):
        yield f"{kept_out:,} images share a patient or a picture with the sources, and were not scored."


def _about_mask(result: dict[str, Any]) -> Iterator[str]:
    strength = result.get("mask_strength", 1)
    if strength == 0:
        yield "No mask beat the base on source validation, so this model answers as its base does."
        yield "Use the base, which is quicker."
        return
    if strength < 1:
        yield f"Source validation chose a weaker mask: strength {strength:g}."
    if result.get("mean_mask") is not None and result.get("predictions_changed") is not None:
        mask = f"{result['mean_mask']:.3f}"
        changed = _percent(result["predictions_changed"])
        yield f"On the target the mean mask is {mask}, and {changed} of predictions changed."
    if result.get("mask_collapsed"):
        yield (
            "The mask has collapsed: it keeps nearly every feature, so this model differs little from its "
            "base. Keep centre=true, and try target=hard or a stronger generator."
        )
