"""Everything about a model except its arrays. It is stored as JSON."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from dgjax.model.heads import ContextHead, CosineHead, LinearHead
from dgjax.nets import chains, gumbel
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet

OPTIONAL = ("pixel_range", "grey", "cosine", "branches", "partner")


@dataclass(frozen=True)
class Mask:
    """A mask on the features: drawn for each image by a `generator` backbone, or the same for all."""

    generator: str | None = None
    inference: gumbel.Inference = "expected"
    tau: float = 0.1
    samples: int = 1


@dataclass(frozen=True)
class Partner:
    """A second encoder, which reads the image at a size of its own.

    The head reads the first encoder's features at length 1, and then these divided by `scale`.
    """

    backbone: str
    image_size: int
    members: int = 1

    @property
    def width(self) -> int:
        return self.members * get_backbone(self.backbone).width(self.image_size)

    @property
    def scale(self) -> float:
        """About the length of its features, so that neither encoder outweighs the other in a distance."""
        return self.width**0.5


@dataclass(frozen=True)
class Spec:
    classes: tuple[str, ...]
    sources: tuple[str, ...]
    backbone: str
    image_size: int
    resize: str = "squash"
    mapper: UNet | None = None
    masks: tuple[Mask, ...] = ()  # more than one when a mask is put on a masked model
    context: str | None = None  # the backbone that embeds a domain, for DA-ERM
    members: int = 1  # an ensemble stacks its mappers and encoders, and joins their features
    pixel_range: str | None = None  # black and white in images of more than 8 bits, as `data.pixel_range`
    grey: bool = False  # the encoder sees no colour
    cosine: bool = False  # the head reads features of length 1
    branches: Literal["norms", "chains"] | None = None  # what the encoder has one of for each source
    partner: Partner | None = None

    def as_dict(self) -> dict[str, Any]:
        """The fields, to store or hash. Unset optional ones are left out, so that stored hashes hold."""
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if name not in OPTIONAL or value}

    @property
    def head(self) -> LinearHead | ContextHead:
        if self.context:
            return ContextHead()
        return CosineHead() if self.cosine else LinearHead()

    @property
    def width(self) -> int:
        """The number of features."""
        backbone = get_backbone(self.backbone)
        if self.branches == "chains":
            return self.members * len(self.sources) * chains.width(backbone, self.image_size)
        return self.members * backbone.width(self.image_size) + (self.partner.width if self.partner else 0)

    @property
    def towers(self) -> dict[str, str]:
        """The parts that are backbones, with the name of each."""
        generators = {f"generator{i}": mask.generator for i, mask in enumerate(self.masks)}
        partner = self.partner.backbone if self.partner else None
        parts = {"encoder": self.backbone, "partner": partner, **generators, "context": self.context}
        return {part: name for part, name in parts.items() if name}

    @property
    def depths(self) -> dict[str, int]:
        """The number of blocks in each tower that a prediction runs."""
        return {p: len(get_backbone(name).blocks) for p, name in self.towers.items() if p != "context"}

    @property
    def parts(self) -> set[str]:
        """The top-level keys of a model's `params`."""
        optional = {"mapper": self.mapper, "context_head": self.context}
        masks = (f"mask{i}" for i in range(len(self.masks)))
        return {"head", *self.towers, *masks, *(part for part, present in optional.items() if present)}
