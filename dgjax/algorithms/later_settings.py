"""Lets an algorithm gain a setting, and keep its stages and its row in a report.

The settings in `ALWAYS` are part of every stage's key. Any other counts only away from its default, which
should therefore do what the algorithm did without it. A user's own defaults are hashed with the code.
"""

from collections.abc import Mapping
from typing import Any

from dgjax import algorithms

ALWAYS = """
    adversary_weight alpha anneal_steps augmentation average_from backbone balance base batch_drop batch_norm
    batch_size beta beta1 cross_domain depth discriminator_lr discriminator_steps discriminator_weight_decay
    domain dropout ema embedder end_patience epochs eta eval_every feature_drop freeze_generator frozen_blocks
    gamma generator generator_weights gradient_penalty grey_tiles head head_bias head_lr head_rate head_steps
    hidden inference lambda1 lambda2 lambda3 lr members mlp_depth mlp_dropout mlp_width optimizer ordered_only
    penalty_weight precision probability prototype_steps puzzles reconstruction refresh_steps remat
    replacement replica residual samples schedule segment_steps selection shares specific stages start
    start_patience steps strengths target tau tolerance uncertainty warmup_steps weight_decay weights width
"""


def is_later_default(cls: Any, name: str, value: Any) -> bool:
    from dgjax.algorithms.core.milestones import in_steps

    default = getattr(cls, name, None)
    if name in cls.milestones and getattr(cls, "steps", None):
        default = in_steps(getattr(cls, name), cls.steps)
    return name not in ALWAYS.split() and (tuple(value) if isinstance(value, list) else value) == default


def without_later_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, in a form that is the same whichever release stored them. It imports JAX."""
    built_in = (getattr(algorithms, name) for name in algorithms.MODULES)
    named = (cls for cls in built_in if getattr(cls, "name", None) == settings["name"])
    cls = next(named, algorithms.Supervised)
    return {
        name: without_later_defaults(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name == "name" or not is_later_default(cls, name, value)
    }
