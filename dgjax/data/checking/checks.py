"""What is wrong with a data set: what stops a run, what it warns of, and all that `dgjax data` lists."""

import collections
import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from dgjax.data import benchmarks
from dgjax.data.benchmarks import Benchmark
from dgjax.data.checking import blanks, classes
from dgjax.data.checking.catalog import Catalog
from dgjax.data.images import Images, join, present_classes
from dgjax.data.problems import Problem, bullets
from dgjax.data.splitting import copies
from dgjax.errors import DataError
from dgjax.runtime.console import log
from dgjax.runtime.words import count, listed

IF_IDS_RESTART = "If each domain has its own ids, such as a patient 1 in every hospital, set"
_said: set[str] = set()


def say(found: Catalog, text: str, level: int = logging.WARNING) -> None:
    """Once only, since a sweep loads the same data for every target and seed."""
    message = f"{found.name}: {text}"
    if message not in _said:
        _said.add(message)
        log.log(level, "%s", message)


def inform(found: Catalog, text: str) -> None:
    say(found, text, logging.INFO)


def warn(found: Catalog, summary: str, problems: Sequence[Problem]) -> None:
    if problems:
        say(found, f"{summary or count(len(problems), 'problem')}:{bullets(problems)}")


def say_how_it_was_read(found: Catalog) -> None:
    if found.request.labels != "ignored" or len(found.manifest.layout) > 1:
        inform(found, f"{found.layout}.")
    warn(found, "", [problem for problem in found.manifest.problems if problem.kind == "note"])


def require_usable(found: Catalog, chosen: Sequence[str] = (), option: str = "--skip-unreadable") -> int:
    """Stops at unusable files, unless they are to be skipped or lie in a domain that is not `chosen`."""
    unused = set(found.domains) - set(chosen or found.domains)
    unusable = [p for p in found.manifest.problems if p.kind == "unusable" and p.domain not in unused]
    if unusable and not found.request.skip_unreadable:
        raise DataError(
            f"{count(len(unusable), 'file')} of {found.name} cannot be used:{bullets(unusable, 20)}\n"
            f"Repair or remove them, or leave them out with {option}. `dgjax data PATH` lists every problem."
        )
    warn(found, f"skipping {count(len(unusable), 'unusable file')}", unusable)
    for name in chosen:
        if not len(found.domains[name]):
            raise DataError(f"Domain {name!r} has no usable image. Repair it, or choose other domains.")
    return len(unusable)


def require_images(found: Catalog) -> list[Images]:
    """The domains that have a usable image, of which there must be one."""
    usable = [images for images in found.domains.values() if len(images)]
    if not usable:
        raise DataError(f"{found.name} holds no usable image:{bullets(found.manifest.problems)}")
    return usable


def check_labels(found: Catalog, sources: Sequence[Images], targets: Sequence[Images]) -> None:
    """The sources and targets share a spelling of classes. In `found`, each still has its own."""
    used = sorted([*sources, *targets], key=lambda images: images.name)
    for problem in _undecided(found, used):
        raise DataError(f"{found.name}: {problem.reason}.")
    as_spelled = [found.domains[images.name] for images in used]
    warn(found, "classes differ between domains", list(classes.differences(as_spelled)))
    learnt = {name for images in sources for name in present_classes(images)}
    for images in targets:
        new = sorted(set(present_classes(images)) - learnt)
        if new:
            say(
                found,
                f"target {images.name} has classes that no source has ({listed(new)}). "
                "Their images cannot be classified correctly.",
            )
    every = join(used)
    pairs = copies.identical(every)
    muddled = pairs[every.labels[pairs[:, 0]] != every.labels[pairs[:, 1]]]
    warn(found, "identical images carry two labels", copies.problems(every, muddled))


def _undecided(found: Catalog, domains: Sequence[Images]) -> list[Problem]:
    is_settled = found.manifest.benchmark or found.given_classes
    reasons = [] if is_settled else classes.undecided(domains, found.request)
    return [Problem(found.name, reason, "undecided") for reason in reasons]


def class_count(found: Catalog) -> int:
    return len(found.unified(list(found.domains))[0].classes)


def differences(found: Catalog, benchmark: Benchmark | None) -> list[str]:
    """How a copy of a benchmark differs from the published one."""
    counts = {name: len(images) for name, images in found.domains.items()}
    return benchmarks.differences(benchmark, counts, class_count(found)) if benchmark else []


def all_problems(found: Catalog, benchmark: Benchmark | None) -> list[Problem]:
    """Everything that is wrong with a data set, whichever domains are chosen."""
    domains = list(found.domains.values())
    unified = found.unified(list(found.domains))
    every = join(unified)
    pairs = np.concatenate([copies.identical(every), copies.near(found, domains)])
    return [
        *found.manifest.problems,
        *_undecided(found, unified),
        *blanks.problems(found.traits, domains),
        *(Problem(found.name, f"not as published: {text}") for text in differences(found, benchmark)),
        *classes.differences(domains),
        *_groups_in_two_parts(copies.linked(found, list(found.domains))),
        *_groups_in_two_domains(found),
        *copies.problems(every, pairs),
    ]


def _groups_in_two_parts(found: Catalog) -> Iterator[Problem]:
    every = join(list(found.domains.values()))
    part = found.splits[every.rows]
    for one, other in itertools.combinations(("train", "validation", "test"), 2):
        both = np.intersect1d(every.groups[part == one], every.groups[part == other])
        where = f"in both {one} and {other} of the data's own split, which leaks"
        names = found.names_of(both)
        if names:
            yield Problem(found.name, f"{_some_groups(found, names)} {where}: {listed(names, 10)}")
        if len(both) > len(names):
            yield Problem(found.name, f"copies of {count(len(both) - len(names), 'picture')} are {where}")


def _groups_in_two_domains(found: Catalog) -> Iterator[Problem]:
    domains = collections.Counter(
        name for images in found.domains.values() for name in found.names_of(images.groups)
    )
    names = sorted(name for name, number in domains.items() if number > 1)
    if names:
        yield Problem(
            found.name,
            f"{_some_groups(found, names)} in more than one domain: {listed(names, 10)}. A target is scored "
            f"without the groups that a source has. {IF_IDS_RESTART} --groups-per-domain here and "
            "--config.data.groups_per_domain in training",
        )


def _some_groups(found: Catalog, names: Sequence[str]) -> str:
    if len(names) == len(found.group_names) > 1:
        return f"all {len(names):,} groups are"
    return f"{len(names):,} of {count(len(found.group_names), 'group')} {'is' if len(names) == 1 else 'are'}"
