"""Lets an algorithm gain a setting and keep its stages.

The first release hashed every setting into a stage's key. A setting of any other name counts only away from
its default, so changing that default needs a new `revision`. A user's own defaults are hashed with the code.
"""

from dgjax.algorithms.core.gradient import Gradient
from dgjax.algorithms.core.interface import Algorithm
from dgjax.algorithms.core.milestones import in_steps

_FIRST = """
    adversary_weight alpha anneal_steps augmentation average_from backbone balance base batch_drop batch_norm
    batch_size beta beta1 cross_domain depth discriminator_lr discriminator_steps discriminator_weight_decay
    domain dropout ema embedder end_patience epochs eta eval_every feature_drop freeze_generator frozen_blocks
    gamma generator generator_weights gradient_penalty grey_tiles head head_bias head_lr head_rate head_steps
    hidden inference lambda1 lambda2 lambda3 lr members mlp_depth mlp_dropout mlp_width optimizer ordered_only
    penalty_weight precision probability prototype_steps puzzles reconstruction refresh_steps remat
    replacement replica residual samples schedule segment_steps selection shares specific stages start
    start_patience steps target tau tolerance uncertainty warmup_steps weight_decay weights width
"""


def is_later_default(algorithm: Algorithm, name: str) -> bool:
    default = getattr(type(algorithm), name, None)
    if isinstance(algorithm, Gradient) and name in algorithm.milestones and type(algorithm).steps:
        default = in_steps(getattr(type(algorithm), name), type(algorithm).steps)
    return name not in _FIRST.split() and getattr(algorithm, name) == default
