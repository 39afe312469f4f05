"""Small settings for every registered algorithm."""

import dgjax
from dgjax import algorithms
from dgjax.algorithms import DomainEmbedder, DomainSpecific, Matcher, Regulariser, StyleTransfer
from dgjax.algorithms.core.solver import Solver
from tests.support import QUICK

# Those that use the training loop.
TRAINED = [name for name in algorithms.CLASSES if not issubclass(algorithms.get(name), Solver)]
# Adam's first steps follow the signs of gradients, which would blow up differences in rounding.
SHARED = QUICK | dict(optimizer="sgd", lr=0.1, batch_norm="train", steps=24, eval_every=12)


def small(name):
    cls = algorithms.get(name)
    base = dict(base=algorithms.ERM(**SHARED))
    whole = {
        "dispel": base | dict(generator="tiny", steps=24, batch_size=8, eval_every=12, lr=0.1),
        "global_mask": base | dict(steps=8, batch_size=16, shares=(0.25, 0.5)),
        "probe": dict(backbone="tiny", steps=24, batch_size=8, eval_every=12, optimizer="sgd", lr=0.3),
        "refit": base | dict(steps=24, batch_size=8, eval_every=12, optimizer="sgd", lr=0.1),
        "swad": base | dict(segment_steps=3, start_patience=1, end_patience=2, refresh_steps=12),
        "sma": base | dict(start=12),
        "eoa": base | dict(start=12, members=2),
    }
    extra = {
        "lrdg": dict(width=2, depth=1, residual=True, lr=0.03, specific=DomainSpecific(**SHARED)),
        "irm": dict(penalty_weight=0.5, anneal_steps=4),
        "vrex": dict(penalty_weight=2.0, anneal_steps=4),
        "fishr": dict(penalty_weight=1.0, anneal_steps=4),
        "dann": dict(mlp_width=8, mlp_dropout=0.1, discriminator_lr=0.01, gradient_penalty=0.1, steps=48),
        "cdann": dict(mlp_width=8, discriminator_lr=0.01, steps=48),
        "da_erm": dict(hidden=32, gamma=0.01, steps=48, embedder=DomainEmbedder(**SHARED, prototype_steps=4)),
        "miro": dict(backbone="small", lr=0.01),
        "mixstyle": dict(backbone="small", lr=0.01, stages=1),
        "jigen": dict(puzzles=3),
        "mmd": dict(gamma=0.01),  # any more, and its narrowest kernel amplifies rounding at this rate
        "mldg": dict(lr=0.05),
        "rsc": dict(feature_drop=0.1),
        "erm_plus_plus": dict(head_steps=3, head_lr=0.1, average_from=16),
        "epi_fcr": dict(episodes_from=4, lr=0.03),
        "masf": dict(hidden=(8,), margin=1.0),
        "par": dict(backbone="small", lr=0.005, adversary_rate=10.0, adversary_weight=0.1),
        "dmg": dict(steps=48),
        "entropy_reg": dict(hidden=(8,), warmup_steps=0),
        "stable_net": dict(balancing_steps=2),
        "match_dg": dict(matcher=Matcher(**SHARED | dict(rounds=1, steps=4, lr=0.01))),
        "mdsdi": dict(lr=0.03),
        "d_sam": dict(backbone="small", chain_dropout=0.1, dropout=0.0, lr=0.03),
        "meta_reg": dict(regulariser=Regulariser(**SHARED, inner_steps=1)),
        "dson": dict(backbone="small", lr=0.01),
        "meta_vib": dict(latent=8, samples=2, steps=48),
        "stylized": dict(
            probability=0.25, transfer=StyleTransfer(**SHARED | dict(backbone="small", width=4, lr=0.003))
        ),
        "ciddg": dict(hidden=(8,)),
    }
    return cls(**whole.get(name) or SHARED | extra.get(name, {}))


def load(folder):
    return dgjax.load_data(folder, target="d", sources="a,b", image_size=12)
