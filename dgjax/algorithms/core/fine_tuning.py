"""Layer decay and WiSE-FT (Wortsman et al., 2022), as wrappers for any method that fine-tunes a backbone."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from optax import GradientTransformation

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.interface import Learner, Parents, State
from dgjax.model import Model, Tree
from dgjax.nets.backbones import get_backbone


class FineTuned(NamedTuple):
    """The backbone that a method fine-tunes."""

    backbone: str
    prefix: str  # of the parts that hold its weights
    parent: str  # which holds its pretrained weights

    def parts(self, params: Tree) -> list[str]:
        return [part for part in params if part.startswith(self.prefix)]


def layer_decayed(
    optimizer: GradientTransformation, tuned: FineTuned, decay: float
) -> GradientTransformation:
    """Each block trains at `decay` times the rate of the next."""
    from_last = get_backbone(tuned.backbone).blocks[::-1]

    def rate(path: tuple[str, ...]) -> float:
        in_backbone = path[0].startswith(tuned.prefix) and path[1] in from_last
        return decay ** from_last.index(path[1]) if in_backbone else 1.0

    return optimizers.scale_each(optimizer, rate)


def blended(inner: Learner, tuned: FineTuned, share: float) -> Learner:
    """Its model's backbone is moved back towards the pretrained one, by `share`."""

    def blend(trained: Tree, pretrained: Tree) -> Tree:
        return trained | {part: _mixed(trained[part], pretrained, share) for part in tuned.parts(trained)}

    def readout(state: State, parents: Parents) -> Model:
        pretrained = parents[tuned.parent]
        params = blend(state.params, pretrained.params)
        stats = blend(state.stats, pretrained.stats)
        return inner.readout(state._replace(params=params, stats=stats), parents)

    return inner._replace(readout=readout)


def _mixed(trained: Any, pretrained: Any, share: float) -> Any:
    """Weights that a method has added to a backbone have no pretrained value, and stay."""
    if not isinstance(trained, Mapping):
        return trained + share * (pretrained - trained)
    shared = trained.keys() & pretrained.keys()
    return {**trained, **{name: _mixed(trained[name], pretrained[name], share) for name in shared}}
