"""What every analysis reads: a model, a sample of each domain, and what the model makes of those images."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from dgjax.data import Images
from dgjax.errors import DataError
from dgjax.inference import passes
from dgjax.model import Model


class NotApplicableError(Exception):
    """An analysis has nothing to say about this model or these images. The message is the reason."""


class Finding(NamedTuple):
    title: str
    figure: Figure
    numbers: dict[str, Any]  # as JSON
    domains: Sequence[str]  # all that the figure or the numbers depend on
    summary: str


class Rows(NamedTuple):
    """One row per image."""

    domain: np.ndarray  # names
    truth: np.ndarray  # class names, which the model may not know
    labels: np.ndarray  # in the model's numbering; -1 for a class that it does not know
    logits: np.ndarray
    features: np.ndarray  # before any mask
    mask: np.ndarray
    context: np.ndarray  # no columns, except for DA-ERM


def sample(images: Images, count: int | None, seed: int) -> Images:
    """Up to `count` images in random order. The draw depends on the files' bytes, not on their order."""
    by_content = np.argsort(images.digests, kind="stable")
    return images.take(np.random.default_rng(seed).permutation(by_content)[:count])


def embed(model: Model, images: Images) -> Rows:
    """Runs the model. DA-ERM takes the context of a domain that is not a source from these very images."""
    prototypes = model.spec.head.prototypes(model.params)
    sources = model.spec.sources
    if prototypes is not None and images.name in sources:
        context: np.ndarray | None = np.asarray(prototypes[sources.index(images.name)])
    else:
        context = passes.context_of(model, images)
    outputs = passes.embed(model, images, context)
    if not all(np.isfinite(array).all() for array in outputs):
        raise DataError(f"The model's outputs on {images.name} are not finite. Train it with a lower rate.")
    return Rows(
        np.full(len(images), images.name),
        np.array(images.classes)[images.labels],
        passes.labels_for(model, images),
        np.asarray(outputs.logits),
        np.asarray(outputs.features),
        np.asarray(outputs.mask),
        np.tile(np.zeros(0, np.float32) if context is None else context, (len(images), 1)),
    )


@dataclasses.dataclass(eq=False)
class Study:
    """A network runs on a domain when an analysis first asks for it, and only then."""

    model: Model
    baseline: Model | None
    samples: dict[str, Images]
    seed: int
    _embedded: dict[tuple[Model, str], Rows] = dataclasses.field(default_factory=dict)
    _shared: dict[Any, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def sources(self) -> list[str]:
        return [name for name in self.samples if name in self.model.spec.sources]

    @property
    def targets(self) -> list[str]:
        return [name for name in self.samples if name not in self.model.spec.sources]

    @property
    def shown(self) -> list[str]:
        """The domains for a figure that has room for one kind: the targets, if there are any."""
        return self.targets or self.sources

    @property
    def captions(self) -> dict[str, str]:
        """What to call each of the `views`."""
        name = self.model.card.get("algorithm", "model")
        if self.baseline is not None:
            return {"baseline": f"baseline ({self.baseline.card.get('algorithm', 'given')})", "model": name}
        return {"baseline": "before masking", "model": name} if self.model.spec.masks else {"model": name}

    def role(self, domain: str) -> str:
        return "source" if domain in self.model.spec.sources else "target"

    def rows(self, domains: Iterable[str], model: Model | None = None) -> Rows:
        keys = [(model or self.model, name) for name in domains]
        for key in keys:
            if key not in self._embedded:
                self._embedded[key] = embed(key[0], self.samples[key[1]])
        return Rows(*map(np.concatenate, zip(*(self._embedded[key] for key in keys), strict=True)))

    def views(self, domains: Sequence[str]) -> dict[str, np.ndarray]:
        """The features that the model's head reads, after those of its baseline if it has one."""
        rows = self.rows(domains)
        own = {"model": rows.features * rows.mask}
        if self.baseline is not None:
            other = self.rows(domains, self.baseline)
            return {"baseline": other.features * other.mask} | own
        return {"baseline": rows.features} | own if self.model.spec.masks else own

    def once(self, compute: Callable[["Study"], np.ndarray]) -> np.ndarray:
        """`compute(self)`, kept for the next analysis that needs it."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]

    def require_sources(self, count: int) -> None:
        if len(self.sources) < count:
            raise NotApplicableError(
                f"it needs images of {count} or more of the model's sources "
                f"({', '.join(self.model.spec.sources) or 'unknown'}), and has {len(self.sources)}"
            )

    def require_target(self) -> None:
        if not self.targets:
            raise NotApplicableError("every domain given is one of the model's sources")


def within_class_share(values: np.ndarray, classes: np.ndarray) -> float | None:
    """The variance of rows within classes over their whole variance, if there is any to measure.

    Both estimates are unbiased. Otherwise a sample with few images a class would look tightly clustered.
    """
    values = values.astype(np.float64)
    names = np.unique(classes)
    if len(names) == len(values) or not np.ptp(values, axis=0).any():
        return None
    members = (values[classes == name] for name in names)
    within = sum(len(rows) * rows.var(0).sum() for rows in members) / (len(values) - len(names))
    return float(within / values.var(0, ddof=1).sum())
