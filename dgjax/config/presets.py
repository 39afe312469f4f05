"""What the files in `configs/` share: the text after the colon, the presets and the papers' settings.

A config lists only what it changes. Everything else is the algorithm's default, in its own file.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from dgjax import algorithms
from dgjax.config.resolve import takes_base
from dgjax.errors import ConfigError, unknown
from dgjax.runtime import hub

Settings = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """The text after the colon, such as `cpu,algorithm=dispel,base=coral,backbone=resnet18`."""

    algorithm: str
    base: str
    backbone: str
    cpu: bool
    frozen: bool = False  # nothing is fine-tuned
    short: bool = False

    @property
    def trained(self) -> str:
        """The method that trains the backbone."""
        return self.base if takes_base(self.algorithm) else self.algorithm


def choose(
    text: str,
    *,
    algorithm: str,
    backbone: str,
    cpu_backbone: str = "resnet18",
    frozen_backbone: str | None = None,
    cpu_frozen_backbone: str | None = None,
    presets: tuple[str, ...] = ("cpu",),
) -> Choice:
    """The keywords are the config's defaults. The frozen ones are for a method that fine-tunes nothing."""
    given: dict[str, str] = {}
    for word in filter(None, map(str.strip, text.split(","))):
        name, _, value = word.partition("=")
        if word not in presets and not (name in ("algorithm", "base", "backbone") and value):
            choices = [*presets, "algorithm=NAME", "base=NAME", "backbone=NAME"]
            raise ConfigError(unknown("choice after the config's colon", word, choices))
        given[name] = value
    cpu = "cpu" in given
    short = "short" in given
    algorithm = given.get("algorithm", algorithm)
    base = given.get("base", "erm")
    if cpu and short:
        raise ConfigError("cpu and short are two presets. Give one of them.")
    frozen = not all(algorithms.get(name).fine_tunes for name in (algorithm, base))
    if "base" in given and not takes_base(algorithm):
        those = ", ".join(filter(takes_base, algorithms.names()))
        raise ConfigError(f"{algorithm} takes no base. These do: {those}.")
    default = cpu_backbone if cpu else backbone
    if frozen and frozen_backbone:
        default = cpu_frozen_backbone if cpu and cpu_frozen_backbone else frozen_backbone
    default = algorithms.get(base if takes_base(algorithm) else algorithm).default_backbone or default
    return Choice(algorithm, base, given.get("backbone", default), cpu, frozen, short)


def own_input(backbone: str) -> Settings:
    """The image size and resizing in the config of a backbone from the hub, and SigLIP's resizing."""
    from dgjax.nets.backbones import get_backbone

    if backbone == "siglip_b16":
        return {"resize": get_backbone(backbone).resize}
    design = get_backbone(backbone).design if hub.is_id(backbone) else None
    return {"image_size": design.image_size, "resize": design.resize} if design and design.resize else {}


def assemble(choice: Choice, data: Settings, shared: Settings, methods: Mapping[str, Settings]) -> ConfigDict:
    """Every fine-tuning method gets `shared`, so that they compare fairly. `methods` adds to each."""

    def settings(name: str, base: str) -> Settings:
        own = {"name": name, **methods.get(name, {})}
        if takes_base(name):
            return own | {"base": settings(base, "erm") | own.get("base", {})}
        given = {k: v for k, v in shared.items() if k == "weights" or algorithms.get(name).fine_tunes}
        return {"backbone": choice.backbone} | given | own

    data = {"root": None, "target": None} | own_input(choice.backbone) | data
    return ConfigDict({"seed": 0, "data": data, "algorithm": settings(choice.algorithm, choice.base)})


# The cpu and short presets. Their choices were made on the sources; docs/results.md has the figures.

AS_ERM: Settings = dict(replacement=True, head_bias=True)  # where LRDG's own defaults differ
# The whole generator trains, as in the paper. Held-out sources chose these over its SGD at temperature 1.
TRAINED_DISPEL: Settings = dict(
    temperature=4.0, optimizer="adam", generator_rate=0.1, weight_decay=0.0, schedule="cosine"
)


def cpu_weights(backbone: str) -> str:
    return "microsoft/resnet-18" if backbone == "resnet18" else "default"


def _brief(choice: Choice, steps: int = 300) -> tuple[Settings, dict[str, Settings]]:
    """The shared settings and each method's own, for a few hundred steps."""
    shared: Settings = dict(weights=cpu_weights(choice.backbone), steps=steps, eval_every=steps // 3)
    shared |= dict(batch_size=16, augmentation="domainbed", batch_norm="train")
    shared |= dict(optimizer="adam", lr=3e-4, head_rate=10.0, weight_decay=0.0)
    shared |= dict(schedule="cosine", warmup_steps=min(20 / steps, 0.5))
    specific = shared | AS_ERM | dict(steps=steps // 2, eval_every=steps // 2, lr=1e-4)
    specific |= dict(warmup_steps=min(5 / (steps // 2), 0.5))
    specific |= dict(weights="default", batch_norm="frozen")  # "default" takes those of stage 2
    # A residual U-Net starts as the identity, and at the paper's λ₂ a short run would leave it so.
    mapper = dict(width=8, depth=2, residual=True, mapper_rate=10.0, lambda2=0.3)
    methods = short_run(steps)
    for name in ("dann", "cdann"):  # the sides take turns, so this gives the encoder ERM's updates
        methods[name] |= dict(steps=2 * steps, eval_every=2 * shared["eval_every"])
        methods[name] |= dict(warmup_steps=shared["warmup_steps"] / 2)
    # Under a falling rate the last weights are the best, and there is nothing to average.
    methods["erm_plus_plus"] |= dict(schedule="constant")
    for name in ("swad", "sma", "eoa"):
        methods[name] |= dict(base=dict(schedule="constant"))
    return shared, methods | {
        "dispel": TRAINED_DISPEL | dict(lr=1e-3, steps=150, batch_size=32, eval_every=150),
        "lrdg": methods["lrdg"] | AS_ERM | mapper | dict(specific=specific),
        "da_erm": dict(embedder=dict(steps=40, prototype_steps=20, batch_size=8, lr=1e-5)),
        **earlier_stages(shared),
    }


def on_cpu(choice: Choice, data: Settings, steps: int = 300) -> ConfigDict:
    """ResNet-18 at 112 pixels for a few hundred steps: minutes on a laptop."""
    return assemble(choice, data | {"image_size": 112}, *_brief(choice, steps))


def _short(choice: Choice, data: Settings) -> ConfigDict:
    """The paper's networks, weights and images, for a few hundred steps. Only the U-Net is narrower."""
    shared, methods = _brief(choice)
    methods["lrdg"] |= dict(depth=4)
    return assemble(choice, data, shared, methods)


def frozen_dispel(steps: int = 400) -> Settings:
    adam = dict(optimizer="adam", lr=1e-3, weight_decay=0.0, schedule="constant")
    length = dict(steps=steps, batch_size=128, eval_every=max(steps // 10, 1))
    return dict(freeze_generator=True, generator_rate=1.0, temperature=4.0) | adam | length


def short_run(steps: int) -> dict[str, Settings]:
    """What each method needs in a run of a few hundred steps. Milestones are shares of the run."""
    methods: dict[str, Settings] = {
        "irm": dict(anneal_steps=1 / 3, penalty_weight=1.0),
        "vrex": dict(anneal_steps=1 / 10, penalty_weight=1.0),
        "fishr": dict(anneal_steps=1 / 3, penalty_weight=1.0),
        "dann": dict(discriminator_lr=3e-4),
        "cdann": dict(discriminator_lr=3e-4),
        "swad": dict(segment_steps=1 / 10, refresh_steps=steps // 6),
        "sma": dict(start=1 / 3),
        "eoa": dict(start=1 / 3, members=3),
        "erm_plus_plus": dict(head_steps=1 / 10, head_lr=1e-3, average_from=1 / 3),
        "epi_fcr": dict(episodes_from=1 / 6),
        "masf": dict(meta_rate=0.1),  # at 1, its second Adam moves as far as the first, and it underfits
        # What starts from nothing needs a higher rate to act in time.
        "par": dict(adversary_rate=10.0),
        "dmg": dict(mask_rate=100.0),
        "entropy_reg": dict(classifier_rate=1.0, warmup_steps=1 / 15),
        "dson": dict(share_rate=30.0, batch_share=0.9),
        "d_sam": dict(chain_dropout=0.1),
    }
    for name in ("coral", "mmd", "group_dro", "mixup", "mldg", "epi_fcr", "lrdg"):
        methods[name] = methods.get(name, {}) | dict(domain_statistics=False)  # normalised as ERM is
    return methods


def earlier_stages(shared: Settings) -> dict[str, Settings]:
    """For the methods that train a helper first: a part of the run's length, with its settings."""
    steps = shared["steps"]
    helper = shared | dict(weights="default", warmup_steps=0)  # "default" takes the method's own
    transfer = dict(steps=steps, batch_size=8, width=64, lr=3e-3, augmentation=shared["augmentation"])
    return {
        "match_dg": dict(matcher=helper | dict(rounds=2, steps=steps // 5)),
        "meta_reg": dict(regulariser=helper | dict(steps=steps // 3)),
        "stylized": dict(transfer=transfer),
    }


# The papers' settings.

DEEPDG: Settings = dict(
    steps=12000,
    batch_size=32,
    optimizer="sgd",
    lr=1e-3,
    weight_decay=5e-4,
    schedule="steps",
    batch_norm="train",
)
# Stage 2's. It sums its loss over three sources where other methods average, so they get three times the
# rate and a third of the decay, which makes the same update.
LIKE_LRDG: Settings = dict(
    steps=0,
    epochs=1200,
    batch_size=10,
    optimizer="sgd",
    lr=3e-3,
    weight_decay=1e-4 / 3,
    eval_every=1000,
    schedule="triangular",
    augmentation="lrdg",
    replacement=False,
    batch_norm="train",
    head_bias=False,
)
# These keep their own optimiser, length and batch norm, which are part of the method or of its figures.
KEEP_THEIR_DEFAULTS = (
    *("miro", "da_erm", "lrdg", "epi_fcr", "masf", "par", "dmg", "entropy_reg", "stable_net", "match_dg"),
    *("mdsdi", "d_sam", "meta_reg", "dson", "meta_vib", "stylized", "ciddg"),
)
# What the authors of these methods change for each data set.
BY_DATA_SET: dict[str, dict[str, Settings]] = {
    "pacs": {"miro": dict(penalty_weight=0.01), "da_erm": dict(embedder=dict(steps=1000))},
    "vlcs": {
        "miro": dict(penalty_weight=0.01, lr=1e-5, dropout=0.5, weight_decay=1e-6),
        "swad": dict(tolerance=0.2, segment_steps=50),
    },
    "office_home": {"miro": dict(dropout=0.1, weight_decay=1e-6)},
    "terra_incognita": {"miro": dict(weight_decay=1e-4)},
    "domainnet": {
        "miro": dict(dropout=0.1, steps=15001, eval_every=1000),
        "swad": dict(segment_steps=500),
        "da_erm": dict(steps=5001),
    },
}


def _full_size(choice: Choice, data: Settings, shared: Settings, own: dict[str, Settings]) -> ConfigDict:
    """A paper's shared SGD, for all but the methods that it would break. `own` is for the paper's method."""
    # The sides take turns, so twice the length gives the encoder ERM's updates. `beta1` is SGD's momentum.
    doubled = {name: 2 * shared[name] for name in ("steps", "epochs") if name in shared}
    dann = doubled | dict(beta1=0.9, discriminator_lr=shared["lr"])
    methods = {"dann": dann, "cdann": dann, **BY_DATA_SET.get(data["name"], {}), **own}
    return assemble(choice, data, {} if choice.trained in KEEP_THEIR_DEFAULTS else shared, methods)


def dispel_paper(
    dataset: str, target: str, rates: Mapping[tuple[str, str], float]
) -> Callable[[str], ConfigDict]:
    """A `get_config` for DISPEL on a base trained as DeepDG does. `rates` are by (base, backbone)."""

    def get_config(text: str = "") -> ConfigDict:
        choice = choose(text, algorithm="dispel", backbone="resnet50", presets=("cpu", "short"))
        if choice.cpu:
            return on_cpu(choice, {"name": dataset, "target": target, "protocol": "domainbed"})
        data = {"name": dataset, "target": target, "protocol": "deepdg", "image_size": 224}
        if choice.short:
            return _short(choice, data)
        # Where the paper has no rate for a base or a backbone, it is that of the nearest ERM.
        nearest = rates.get(("erm", choice.backbone), rates["erm", "resnet50"])
        lr = rates.get((choice.base, choice.backbone), nearest)
        dispel = TRAINED_DISPEL | dict(lr=lr, batch_size=128 if choice.backbone == "resnet18" else 64)
        return _full_size(choice, data, DEEPDG, {"dispel": dispel})

    return get_config


def lrdg_paper(dataset: str, target: str, backbone: str, protocol: str) -> Callable[[str], ConfigDict]:
    """A `get_config` for LRDG. Any other algorithm trains as its last classifier does."""

    def get_config(text: str = "") -> ConfigDict:
        choice = choose(text, algorithm="lrdg", backbone=backbone, presets=("cpu", "short"))
        if choice.cpu:
            return on_cpu(choice, {"name": dataset, "target": target, "protocol": "domainbed"})
        data = {"name": dataset, "target": target, "protocol": protocol, "image_size": 224, "resize": "crop"}
        if choice.short:
            return _short(choice, data)
        return _full_size(choice, data, LIKE_LRDG, {})

    return get_config
