"""A finished model that a run is given as a parent, in place of an algorithm to train."""

import dataclasses

import jax

from dgjax.algorithms.core.interface import Algorithm
from dgjax.data import Sources
from dgjax.data.names import spellings
from dgjax.errors import ConfigError
from dgjax.model import Model
from dgjax.runtime import resizing
from dgjax.runtime.console import log


def aligned(algorithm: Algorithm, sources: Sources) -> Algorithm:
    """An imported base takes on the run's sources, and its head the run's order of classes."""
    base = getattr(algorithm, "base", None)
    if not isinstance(base, Model) or base.spec.sources:
        return algorithm
    spelled = spellings([sources.classes], [base.spec.classes])
    names = [name if name in sources.classes else spelled[name] for name in base.spec.classes]
    if sorted(names) != sorted(sources.classes):
        return algorithm  # `check` says how they differ
    order = [names.index(name) for name in sources.classes]
    head = jax.tree.map(lambda array: array[..., order], base.params["head"])
    # Stored stage keys hash the base with the run's spelling of its resizing.
    resize = sources.resize if base.spec.resize == f"{sources.resize}:whole" else base.spec.resize
    spec = dataclasses.replace(base.spec, classes=sources.classes, sources=sources.names, resize=resize)
    changes = {"base": dataclasses.replace(base, spec=spec, params=base.params | {"head": head})}
    return dataclasses.replace(algorithm, **changes)


def check(what: str, model: Model, sources: Sources) -> None:
    """A model that has seen other images may have seen the target, or the images that validate this run."""
    for field, here in dict(
        classes=sources.classes,
        sources=sources.names,
        image_size=sources.image_size,
        resize=sources.resize,
        pixel_range=sources.pixel_range,
    ).items():
        there = getattr(model.spec, field)
        if there == here or (field == "resize" and resizing.whole(there) == resizing.whole(sources.resize)):
            continue
        if field in ("classes", "sources"):
            fix = "They must match"
        elif there is None:
            fix = f"Import or train it with that {field}"
        else:
            fix = f"Set the data's {field} to {there}"
        raise ConfigError(f"{what} was trained with {field} {there}, but this run has {here}. {fix}.")
    card = model.card
    if card.get("unknown_sources") or "split" not in card:
        log.warning("%s has unknown sources, so it may have seen the validation images or the target.", what)
    elif card.get("trained_on_validation"):
        raise ConfigError(
            f"{what} was trained on its validation images too, so none are left to validate on. Train it "
            "again with --config.algorithm.all_images=false."
        )
    elif card["split"] != sources.fingerprint:
        raise ConfigError(
            f"{what} was trained on another split of the sources, so it may have seen this run's validation "
            f"images. Use its seed, {card['seed']}, and its protocol, {card['protocol']}. If the images have "
            "changed since, train it again."
        )
