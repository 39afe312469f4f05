"""Which domains are the sources and which the targets, from the names that someone typed."""

import dataclasses
import re
from collections.abc import Sequence

from dgjax.data.checking.catalog import Catalog
from dgjax.data.names import clean, loose_key, part_of
from dgjax.data.problems import bullets
from dgjax.data.request import option
from dgjax.errors import ConfigError, DataError, unknown
from dgjax.runtime.words import listed

Names = str | Sequence[str] | None


def with_named_parts(found: Catalog, sources: Names, target: Names) -> Catalog:
    """Data that has no domains, with its parts as domains if those are what was asked for."""
    names = [*_as_names(target, ()), *_as_names(sources, ())]
    return _parts_as_domains(found) if not found.labelled_domains and _names_parts(names, found) else found


def _as_names(given: Names, domains: Sequence[str]) -> list[str]:
    items = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    texts = [clean(str(item)) for item in items if item is not None]
    names = (name for text in texts for name in ([text] if text in domains else text.split(",")))
    return [name.strip() for name in names if name.strip()]


def _names_parts(names: list[str], found: Catalog) -> bool:
    return bool(names) and {part_of(name) for name in names} <= set(found.splits) - {""}


def _parts_as_domains(found: Catalog) -> Catalog:
    """Lets `test` be the target of data that has a split and no domains. The rest is the one source."""
    (images,) = found.domains.values()
    parts = found.parts(images.name)
    masks = {"test": parts == "test", "train": parts != "test"}
    if not masks["test"].any():
        masks = {"train": parts != "validation", "validation": parts == "validation"}
    domains = {part: images.take(mask).named(part) for part, mask in masks.items()}
    line = f"With no domain labels, its parts stand in for domains: {', '.join(masks)}"
    return dataclasses.replace(found, manifest=found.manifest.noting(line), domains=domains)


def choose(found: Catalog, sources: Names, target: Names) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The sources and the targets, each in sorted order however they were given."""
    domains = list(found.domains)
    targets = {_match(name, found) for name in _as_names(target, domains)}
    named = {_match(name, found) for name in _as_names(sources, domains)}
    chosen = named or set(domains) - targets
    if chosen & targets:
        raise ConfigError(f"{listed(sorted(chosen & targets))} cannot be both a source and a target.")
    if not chosen:
        raise ConfigError(
            f"Every domain of {found.name} is a target ({listed(domains)}). Leave one to train on."
        )
    return tuple(sorted(chosen)), tuple(sorted(targets))


def _match(name: str, found: Catalog) -> str:
    domains = list(found.domains)
    known = found.manifest.benchmark
    alias = known.domain(name) if known else None if found.labelled_domains else part_of(name)
    by_initial = [d for d in domains if known and len(name) == 1 and d.lower().startswith(name.lower())]
    by_key = [d for d in domains if loose_key(name) and loose_key(d) == loose_key(name)]
    for matches in (
        [d for d in domains if d == name],
        by_key,
        [d for d in domains if d == alias],
        by_initial,
    ):
        if len(matches) == 1:
            return matches[0]
    if not found.labelled_domains and len(domains) == 1:
        raise DataError(
            f"Unknown domain {name!r}: {found.name} has no domain labels. Give no target, arrange the images "
            f"as <domain>/<class>/<image>, or set {option('domain_column')}. It was read as: {found.layout}"
        )
    left_out = [
        p
        for p in found.manifest.problems
        if p.reason.startswith("left out") and name in re.split(r"[/\\]", p.path)
    ]
    raise DataError(unknown("domain", name, domains) + (bullets(left_out, 3) if left_out else ""))
