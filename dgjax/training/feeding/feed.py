"""What the loop sees of the data: training batches and validation scores, from the sources alone."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dgjax.algorithms.core.interface import Plan
from dgjax.data import Sources
from dgjax.data.batches import Reader, prefetch, training_batches, training_draws
from dgjax.data.pixels.augment import AUGMENTATIONS
from dgjax.errors import StorageError
from dgjax.inference import passes
from dgjax.inference.features import cached_reader
from dgjax.model import Model
from dgjax.runtime import devices, resizing
from dgjax.scoring import metrics
from dgjax.training.feeding import dense
from dgjax.training.feeding.matching import matches
from dgjax.training.step.steps import Rows


@dataclass(frozen=True)
class Feed:
    sources: Sources
    plan: Plan
    seed: int
    first_model: Model | None  # holds the weights of `plan.cached`, which never change
    matched_by: Model | None = None  # see `Plan.matched`

    @functools.cached_property
    def reader(self) -> Reader:
        sources = self.sources
        if self.first_model is None:
            return Reader(sources.image_size, resizing.whole(sources.resize))
        train = sources.train if self.plan.steps else ()
        return cached_reader(self.first_model, self.plan.cached, [*train, *sources.validation])

    @property
    def training_reader(self) -> Reader:
        soft = {"soft_label": self.sources.soft_labels} if self.sources.soft_labels else {}
        augmentation = AUGMENTATIONS[self.plan.augmentation]
        return dataclasses.replace(
            self.reader, augmentation=augmentation, cached={**self.reader.cached, **soft}
        )

    def batches(self, start: int) -> Iterator[Rows]:
        """Read by threads on the host. They also start each transfer, so it overlaps the steps before it."""
        batches = training_batches(
            self.sources.train, self.plan.groups, self.training_reader, **self._drawing
        )
        return prefetch(batches[start:].map(devices.assemble))

    def dense_batches(self, start: int, room: int) -> Iterator[Rows] | None:
        """The same batches from a dense copy, if the run repays it. `room` is a device's spare bytes.

        A CPU has none, and needs no copy: its steps are far slower than `batches`.
        """
        plan, train, read = self.plan, self.sources.train, self.training_reader
        if not room or (plan.steps - start) * plan.batch_size * len(plan.groups) < sum(map(len, train)):
            return None
        drawn = training_draws(train, plan.groups, **self._drawing)[start:]
        size = dense.size(train, read)
        if size <= room:
            return map(dense.Resident(train, read).fill, drawn)
        with contextlib.suppress(OSError, StorageError):  # the disk is full, or cannot be written
            if size <= dense.disk_room():
                return prefetch(drawn.map(dense.Mapped(train, read).fill))
        return None

    @functools.cached_property
    def _drawing(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "steps": plan.steps,
            "batch_size": plan.batch_size,
            "seed": [self.seed, plan.replica],
            "replacement": plan.replacement,
            "balanced": plan.balanced,
            "rows": devices.own_rows(plan.batch_size),
            "matches": matches(self.sources.train, self.matched_by, self.seed) if plan.matched else (),
        }


def validate(model: Model, sources: Sources, read: Reader) -> dict[str, dict[str, Any]]:
    """The model's scores on each source's validation images."""
    scores = {}
    for index, (name, images) in enumerate(zip(sources.names, sources.validation, strict=True)):
        scores[name] = metrics.scores(passes.predict(model, images, read, domain=np.array(index, np.int32)))
    return scores
