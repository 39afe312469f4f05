"""The papers' configs on the given data and weights, and stages that start without training their parents."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax

from dgjax.algorithms.core.interface import Algorithm, Pretrained, Task, Weights
from dgjax.algorithms.core.supervised import handed_down
from dgjax.config import load_config
from dgjax.data import Data, load_data
from dgjax.nets.backbones import get_backbone
from dgjax.weights import load_weights, weights_identity

BACKBONES = ("resnet18", "resnet50")
FAMILIES = (
    "densenet121",
    "efficientnet_b0",
    "convnext_tiny",
    "mobilenetv3_large_100",
)  # with default weights


@dataclass(frozen=True)
class Setup:
    data: str
    lists: str | None
    resnet18: str
    resnet50: str
    tiny: bool = False  # the demo's network on 16 pixels, to try the command itself

    def dispel(self, target: str, backbone: str = "resnet18") -> tuple[Any, Data]:
        settings = {"base.weights": self.weights(backbone), "generator_weights": self.weights("resnet50")}
        if self.tiny:
            settings |= {
                "generator": "small",
                "batch_size": 8,
                "base.batch_size": 4,
                "base.augmentation": "none",
            }
        return self._load("dispel", backbone, settings, {"target": target})

    def lrdg(self, target: str) -> tuple[Any, Data]:
        settings = {"weights": self.weights("resnet18")}
        if self.tiny:
            settings |= {"width": 2, "depth": 1, "batch_size": 4, "specific.batch_size": 4}
            settings |= {"augmentation": "none", "specific.augmentation": "none"}
        return self._load("lrdg", "resnet18", settings, {"target": target, "lists": self.lists})

    def targets(self) -> list[str]:
        domains = list(load_data(self.data).domains)
        return domains[:1] if self.tiny else domains

    def identity(self) -> dict[str, Any]:
        """What a record must share with this setup to be continued. Paths play no part."""
        weights = {} if self.tiny else {name: weights_identity(self.weights(name)) for name in BACKBONES}
        return {"data": load_data(self.data).record, "lists": bool(self.lists), "tiny": self.tiny, **weights}

    def weights(self, backbone: str) -> Any:
        return "none" if self.tiny else getattr(self, backbone, "default")

    def _load(self, paper: str, backbone: str, settings: dict[str, Any], data: dict[str, Any]) -> Any:
        data = data | {"name": None, "root": self.data} | ({"image_size": 16} if self.tiny else {})
        groups = {"algorithm": settings, "data": data}
        overrides = {f"{group}.{name}": x for group, given in groups.items() for name, x in given.items()}
        config = load_config(
            f"configs/{paper}_pacs.py:backbone={'small' if self.tiny else backbone}", overrides
        )
        return config.algorithm(), config.data()


def untrained_parents(algorithm: Algorithm, task: Task, load: bool = True) -> dict[str, Any]:
    """Each parent as it is before its first step. Without `load`, pretrained weights are random too."""

    def untrained(parent: Any, key: jax.Array) -> Any:
        if isinstance(parent, Pretrained) and load:
            return Weights(*load_weights(parent.backbone, parent.source))
        if isinstance(parent, Pretrained):
            return Weights(*get_backbone(parent.backbone).init(key, task.image_size))
        learner = parent.learner(task)
        start = jax.jit(lambda key, above: learner.readout(learner.init(key, above), above))
        return start(key, untrained_parents(parent, task, load))

    parents = algorithm.parents(task).items()
    return {role: untrained(parent, jax.random.key(i)) for i, (role, parent) in enumerate(parents)}


def first_classifier(lrdg: Any, task: Task) -> Any:
    return dataclasses.replace(handed_down(lrdg, lrdg.specific), domain=task.sources[0])
