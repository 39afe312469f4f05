"""Trains every variant on each base, and keeps which unseen images it gets right."""

import itertools
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import dgjax
from benchmarks.masks import variants
from benchmarks.masks.frozen import Frozen
from benchmarks.masks.variants import Rows, Variant, join
from dgjax import storage
from dgjax.config import build, load_config
from dgjax.console import log
from dgjax.data import Data
from dgjax.model import Model, Spec
from dgjax.weights import load_weights

KIND, VERSION = "mask_study", 1
BASE, CONTROL = "ERM", "Refitted head"
VARIANTS = {
    CONTROL: Variant("head", "labels"),
    "DISPEL": Variant("mask", "agreement"),
    "Mask, true labels": Variant("mask", "labels"),
    "Mask, keeping 50%": Variant("mask", "agreement", budget=0.5),
    "Mask, true labels, keeping 25%": Variant("mask", "labels", budget=0.25),
    "Mask, restyled agreement": Variant("mask", "agreement", restyled=True),
    "Mask, restyled, true labels": Variant("mask", "labels", restyled=True),
    "Refitted head, restyled": Variant("head", "labels", restyled=True),
    "Refitted head on both backbones": Variant("wide head", "labels"),
}
# These start from a base that was denied one source. The flag says whether they see that source alone.
ON_A_NEW_SOURCE = {
    "Mask, on the new source alone": (Variant("mask", "labels"), True),
    "Mask, with the new source added": (Variant("mask", "labels"), False),
    "Refitted head, with the new source added": (Variant("head", "labels"), False),
}


class Study:
    def __init__(self, config: str, overrides: dict[str, Any], workdir: str, records: pathlib.Path) -> None:
        self.config, self.overrides, self.workdir, self.records = config, overrides, workdir, records
        whole = load_config(config, overrides)
        data, options = whole.data(), whole.algorithm_options
        self.domains, self.erm, name = data.domains, build(options["base"]), options["generator"]
        spec = Spec(data.sources.classes, (), name, data.sources.image_size, data.sources.resize)
        params, stats = load_weights(name, options["generator_weights"])
        self.frozen = Frozen(Model(spec, {"encoder": params}, {"encoder": stats}))

    def run(self, seeds: Sequence[int]) -> None:
        """Held-out sources first, then the targets. A record that is there already is not made again."""
        for unseen in itertools.combinations(self.domains, 2):
            self._keep("sources", unseen, seeds[0])
        for seed, target in itertools.product(seeds, self.domains):
            self._keep("targets", (target,), seed)
        for target in self.domains:
            self._keep("new_source", (target,), seeds[0])

    def _keep(self, part: str, unseen: Sequence[str], seed: int) -> None:
        path = self.records / f"{part}-{'+'.join(unseen)}-{seed}.json"
        if path.exists():
            return
        log.info("Making %s", path.name)
        data = self._data(unseen, seed)
        outcomes = self._with_a_new_source(data) if part == "new_source" else self._on_one_base(data)
        about = {"part": part, "seed": seed, "protocol": data.sources.protocol, "data": data.record}
        storage.write_record(path, KIND, VERSION, about | {"outcomes": list(outcomes)})

    def _data(self, unseen: Sequence[str], seed: int) -> Data:
        overrides = self.overrides | {"data.target": ",".join(unseen), "seed": seed}
        return load_config(self.config, overrides).data()

    def _on_one_base(self, data: Data) -> Iterator[dict[str, Any]]:
        base = dgjax.fit(self.erm, data, self.workdir)
        head, (train, validation, targets) = base.params["head"], self._rows(base, data)
        clean = join(train)
        restyled = join([self.frozen.restyled(base, images) for images in data.sources.train])
        yield from _outcomes(BASE, VARIANTS[CONTROL], head, base, targets)
        for name, variant in VARIANTS.items():
            layer = variants.fit(variant, head, clean, restyled, validation, data.seed)
            yield from _outcomes(name, variant, layer, base, targets)

    def _with_a_new_source(self, data: Data) -> Iterator[dict[str, Any]]:
        for index, new in enumerate(data.sources.names):
            base = dgjax.fit(self.erm, self._data([new, data.targets[0].name], data.seed), self.workdir)
            head, (train, validation, targets) = base.params["head"], self._rows(base, data)
            for name, (variant, alone) in ON_A_NEW_SOURCE.items():
                rows = train[index] if alone else join(train)
                layer = variants.fit(variant, head, rows, None, validation, data.seed)
                yield from _outcomes(name, variant, layer, base, targets)

    def _rows(self, base: Model, data: Data) -> tuple[list[Rows], list[Rows], dict[str, Rows]]:
        train, validation = (
            [self.frozen.clean(base, images) for images in part]
            for part in (data.sources.train, data.sources.validation)
        )
        return train, validation, {images.name: self.frozen.clean(base, images) for images in data.targets}


def _outcomes(
    name: str, variant: Variant, layer: Any, base: Model, targets: dict[str, Rows]
) -> Iterator[dict[str, Any]]:
    for domain, rows in targets.items():
        right = variants.correct(variant, layer, base.params["head"], rows)
        about = {"variant": name, "base": base.card["stage"], "domain": domain, "images": len(right)}
        yield about | {"correct": np.packbits(right).tobytes().hex()}
