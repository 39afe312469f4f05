"""What the files in `configs/` share: the text after the colon, the papers' settings and the `cpu` preset.

A config lists only what it changes. Everything else is the algorithm's default, in its own file.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from dgjax import algorithms
from dgjax.errors import ConfigError, unknown

Settings = dict[str, Any]
WITH_A_BASE = ("dispel", "global_mask", "refit", "swad", "sma", "eoa")
FROZEN = ("probe",)  # these fine-tune nothing, so of the shared settings they take only the weights


@dataclass(frozen=True)
class Choice:
    """The text after the colon, such as `cpu,algorithm=dispel,base=coral,backbone=resnet18`."""

    algorithm: str
    base: str
    backbone: str
    cpu: bool
    frozen: bool = False  # nothing is fine-tuned


def choose(
    text: str,
    *,
    algorithm: str,
    backbone: str,
    cpu_backbone: str = "resnet18",
    frozen_backbone: str | None = None,
    cpu_frozen_backbone: str | None = None,
) -> Choice:
    """The keywords are the config's defaults. The frozen ones are for a method that fine-tunes nothing."""
    given: dict[str, str] = {}
    for word in filter(None, map(str.strip, text.split(","))):
        name, _, value = word.partition("=")
        if word != "cpu" and not (name in ("algorithm", "base", "backbone") and value):
            choices = ["cpu", "algorithm=NAME", "base=NAME", "backbone=NAME"]
            raise ConfigError(unknown("choice after the config's colon", word, choices))
        given[name] = value
    cpu, algorithm, base = "cpu" in given, given.get("algorithm", algorithm), given.get("base", "erm")
    for name in (algorithm, base):
        if name not in algorithms.names():
            raise ConfigError(unknown("algorithm", name, algorithms.names()))
    if "base" in given and algorithm not in WITH_A_BASE:
        raise ConfigError(f"{algorithm} takes no base. These do: {', '.join(WITH_A_BASE)}.")
    default = cpu_backbone if cpu else backbone
    frozen = algorithm in FROZEN or base in FROZEN
    if frozen and frozen_backbone:
        default = cpu_frozen_backbone if cpu and cpu_frozen_backbone else frozen_backbone
    return Choice(algorithm, base, given.get("backbone", default), cpu, frozen)


def assemble(choice: Choice, data: Settings, shared: Settings, methods: Mapping[str, Settings]) -> ConfigDict:
    """Every fine-tuning method gets `shared`, so that they compare fairly. `methods` adds to each."""

    def settings(name: str, base: str) -> Settings:
        own = {"name": name, **methods.get(name, {})}
        if name in WITH_A_BASE:
            return own | {"base": settings(base, "erm")}
        given = shared if name not in FROZEN else {k: v for k, v in shared.items() if k == "weights"}
        return {"backbone": choice.backbone} | given | own

    data = {"root": None, "target": None} | data
    return ConfigDict({"seed": 0, "data": data, "algorithm": settings(choice.algorithm, choice.base)})


# The cpu preset. Its choices were made on source validation; docs/results.md has its figures.


def cpu_weights(backbone: str) -> str:
    return f"timm/{backbone}.a1_in1k" if backbone in ("resnet18", "resnet50") else "default"


def on_cpu(choice: Choice, data: Settings) -> ConfigDict:
    """ResNet-18 at 112 pixels for a few hundred steps: minutes on a laptop."""
    start = {"backbone": choice.backbone, "weights": cpu_weights(choice.backbone)}
    shared: Settings = start | dict(
        steps=300, batch_size=16, eval_every=100, augmentation="domainbed", batch_norm="frozen"
    )
    shared |= dict(
        optimizer="adam", lr=4e-4, head_rate=20.0, weight_decay=0.0, schedule="cosine", warmup_steps=20
    )
    generator = dict(generator="resnet18", generator_weights=cpu_weights("resnet18"), freeze_generator=True)
    methods: Settings = short_run(shared["steps"]) | {
        "dispel": generator | cached_dispel(1000),
        "lrdg": dict(
            width=8, depth=2, residual=True, specific=shared | dict(steps=60, eval_every=60, warmup_steps=5)
        ),
        "da_erm": dict(embedder=start | dict(steps=40, prototype_steps=20, batch_size=8, lr=1e-5)),
    }
    return assemble(choice, data | {"image_size": 112}, shared, methods)


def cached_dispel(steps: int) -> Settings:
    adam = dict(optimizer="adam", lr=1e-3, weight_decay=0.0, schedule="constant")
    return adam | dict(steps=steps, batch_size=128, eval_every=max(steps // 10, 1))


def short_run(steps: int) -> dict[str, Settings]:
    """Moves the milestones that methods count in steps to their place in a run of this length."""
    return {
        "irm": dict(anneal_steps=steps // 3, penalty_weight=1.0),
        "vrex": dict(anneal_steps=steps // 10),
        "fishr": dict(anneal_steps=steps // 3),
        "dann": dict(discriminator_lr=3e-4),
        "cdann": dict(discriminator_lr=3e-4),
        "swad": dict(segment_steps=steps // 10, refresh_steps=steps // 6),
        "sma": dict(start=steps // 3),
        "eoa": dict(start=steps // 3, members=3),
        "erm_plus_plus": dict(head_steps=steps // 10, head_lr=1e-3, average_from=steps // 3),
    }


# The papers' settings.

DEEPDG = dict(
    steps=12000,
    batch_size=32,
    optimizer="sgd",
    lr=1e-3,
    weight_decay=5e-4,
    schedule="steps",
    batch_norm="train",
)


def dispel_paper(
    dataset: str, target: str, rates: Mapping[tuple[str, str], float]
) -> Callable[[str], ConfigDict]:
    """A `get_config` for DISPEL on a base trained as DeepDG does. `rates` are by (base, backbone)."""

    def get_config(text: str = "") -> ConfigDict:
        choice = choose(text, algorithm="dispel", backbone="resnet50")
        if choice.cpu:
            return on_cpu(choice, {"name": dataset, "target": target, "protocol": "domainbed"})
        # Where the paper has no rate for a base or a backbone, it is that of the nearest ERM.
        nearest = rates.get(("erm", choice.backbone), rates["erm", "resnet50"])
        lr = rates.get((choice.base, choice.backbone), nearest)
        methods = {"dispel": dict(lr=lr, batch_size=128 if choice.backbone == "resnet18" else 64)}
        data = {"name": dataset, "target": target, "protocol": "deepdg", "image_size": 224}
        return assemble(choice, data, {} if "lrdg" in (choice.algorithm, choice.base) else DEEPDG, methods)

    return get_config


def lrdg_paper(dataset: str, target: str, backbone: str, protocol: str) -> Callable[[str], ConfigDict]:
    """A `get_config` for LRDG. Any other algorithm gets stage 2's optimiser and images, for 30,000 steps."""

    def get_config(text: str = "") -> ConfigDict:
        choice = choose(text, algorithm="lrdg", backbone=backbone)
        if choice.cpu:
            return on_cpu(choice, {"name": dataset, "target": target, "protocol": "domainbed"})
        shared = dict(
            steps=30000, batch_size=10, optimizer="sgd", lr=1e-3, weight_decay=1e-4, eval_every=1000
        )
        shared |= dict(schedule="triangular", augmentation="lrdg", replacement=False, batch_norm="train")
        data = {"name": dataset, "target": target, "protocol": protocol, "image_size": 224, "resize": "crop"}
        lrdg = dict(steps=0, specific={"backbone": choice.backbone})
        return assemble(choice, data, shared | {"head_bias": False}, {"lrdg": lrdg})

    return get_config
