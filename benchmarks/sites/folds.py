"""Compares the ways to adapt, and measures `unfamiliar`, on held-out sources. It takes a few minutes.

Two domains are left out, in every combination. A head is fitted on frozen features of the rest, and each of
the two is the site in turn. One choice serves all targets, so every domain informs it.
"""

import argparse
import collections
import itertools
import pathlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from benchmarks import program
from dgjax.data import Images, load_images
from dgjax.data.splitting.folds import group_folds
from dgjax.inference.features import features
from dgjax.model import Model, Spec, linear
from dgjax.model.linear import Examples, Head
from dgjax.model.reference import Reference
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import console
from dgjax.scoring import metrics
from dgjax.site import heads
from dgjax.site.adapting import LEAST_UNLABELLED
from dgjax.weights import load_weights

BACKBONES = ("dinov2_small_concat", "resnet18")
IMAGE_SIZE = 112
RESIZE = "squash:bicubic"
IMAGES = 200  # of each domain
SKEW = 20  # the commonest class against the rarest
SHOTS = 5
HARM = 2  # points

Domain = tuple[Examples, np.ndarray]  # with each image's group
Figures = dict[tuple[str, str], list[float]]  # by row and column


def frozen_features(backbone: str, sets: Sequence[Images]) -> list[np.ndarray]:
    params, stats = load_weights(backbone, str(get_backbone(backbone).weights))
    model = Model(Spec((), (), backbone, IMAGE_SIZE, RESIZE), {"encoder": params}, {"encoder": stats})
    rows = features(model, "encoder", model.spec.depths["encoder"], sets)
    return [np.stack([rows[digest] for digest in images.digests.tolist()]) for images in sets]


def embed(root: pathlib.Path, backbone: str) -> list[Domain]:
    samples = [images.take(np.argsort(images.digests)[:IMAGES]) for images in load_images(root)]
    found = zip(frozen_features(backbone, samples), samples, strict=True)
    return [(Examples(rows, images.labels), images.groups) for rows, images in found]


def take(examples: Examples, rows: np.ndarray) -> Examples:
    return Examples(examples.features[rows], examples.labels[rows])


def joined(parts: Sequence[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def skewed(labels: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Samples drawn with replacement, in which each class is the commonest in turn."""
    counts = np.bincount(labels)
    shares = random.permutation(np.geomspace(1, SKEW, len(counts)))
    for turn in range(len(counts)):
        chances = np.roll(shares, turn)[labels] / counts[labels]
        yield random.choice(len(labels), IMAGES, p=chances / chances.sum())


def sites(whole: Examples, own: Examples, random: np.random.Generator) -> Iterator[tuple[str, Examples]]:
    yield "As it is", whole
    for rows in skewed(whole.labels, random):
        yield "Skewed classes", take(whole, rows)
    for label in np.flatnonzero(np.bincount(whole.labels) >= LEAST_UNLABELLED):
        yield "One class", take(whole, whole.labels == label)
    yield "Own sources", own


def gains_without_labels(head: Head, reference: Reference, site: Examples) -> dict[str, float]:
    """In points of accuracy. As in `adapt`, a site that has not shifted leaves the head alone."""
    assert reference.classes

    def accuracy(head: Head) -> float:
        return 100 * np.mean(linear.logits(head, site.features).argmax(1) == site.labels)

    shifted = reference.has_shifted(reference.distances(site.features))
    new = {
        "shift": heads.shift(head, reference.classes, site.features),
        "prototypes": heads.prototypes(head, site.features),
    }
    return {name: accuracy(each) - accuracy(head) if shifted else 0.0 for name, each in new.items()}


def with_labels(head: Head, reference: Reference, domain: Domain, foreign: np.ndarray) -> dict[str, float]:
    """Labels come from one half of the site's groups, and the other half is scored."""
    site, groups = domain
    lends = group_folds(groups, site.labels, 2) == 0
    few = np.concatenate([np.flatnonzero(lends & (site.labels == k))[:SHOTS] for k in np.unique(site.labels)])
    scored = take(site, ~lends)

    def balanced(head: Head) -> float:
        return metrics.balanced_accuracy(scored.labels, linear.logits(head, scored.features).argmax(1))

    return {
        "Balanced accuracy": balanced(head),
        f"With {SHOTS} labels a class": balanced(heads.with_labels(head, reference.classes, take(site, few))),
        "Unfamiliar: the site": unfamiliar(reference, site.features),
        "Unfamiliar: other data sets": unfamiliar(reference, foreign),
    }


def unfamiliar(reference: Reference, rows: np.ndarray) -> float:
    return float(reference.unfamiliar(reference.distances(rows)).mean())


def trained(sources: Sequence[Domain], classes: int) -> tuple[Head, Reference, Examples]:
    """Of six parts of each source, four train, one validates, and one is returned unseen."""
    parts = [(examples, group_folds(groups, examples.labels, 6)) for examples, groups in sources]
    train = [take(examples, part > 1) for examples, part in parts]
    reference = Reference.of(train, [examples.features[part == 1] for examples, part in parts])
    assert reference
    unseen = joined([take(examples, part == 0) for examples, part in parts])
    return fitted(train, classes), reference, unseen


def fitted(train: Sequence[Examples], classes: int) -> Head:
    weights = np.concatenate([linear.sample_weights(own.labels) for own in train]) / len(train)
    every = joined(train)
    zero = {"kernel": np.zeros((every.features.shape[1], classes), "f"), "bias": np.zeros(classes, "f")}
    return linear.fit(every, weights, 1.0, zero)


def measure(sets: Mapping[str, Sequence[Domain]], gains: Figures, shares: Figures) -> None:
    random = np.random.default_rng(0)
    for name, domains in sets.items():
        others = [examples for other in sets if other != name for examples, _ in sets[other]]
        foreign = np.concatenate([examples.features[:25] for examples in others])
        classes = 1 + max(examples.labels.max() for examples, _ in domains)
        for pair in itertools.combinations(range(len(domains)), 2):
            head, reference, own = trained([d for i, d in enumerate(domains) if i not in pair], classes)
            shares["Unfamiliar: unseen source images", name].append(unfamiliar(reference, own.features))
            for domain in (domains[i] for i in pair):
                for row, share in with_labels(head, reference, domain, foreign).items():
                    shares[row, name].append(share)
                for kind, site in sites(domain[0], own, random):
                    for method, gain in gains_without_labels(head, reference, site).items():
                        gains[kind, method].append(gain)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sites.folds", description=__doc__)
    parser.add_argument(
        "data", nargs="+", type=pathlib.Path, help="two data sets or more, of 3 domains or more"
    )
    roots = parser.parse_args(argv).data
    gains: Figures = collections.defaultdict(list)
    shares: Figures = collections.defaultdict(list)
    for backbone in BACKBONES:
        measure({root.name: embed(root, backbone) for root in roots}, gains, shares)

    table = [["Site", "Method", "Sites", "Mean gain", "Worst", f"Lose over {HARM}, %"]]
    for (kind, method), own in gains.items():
        harmed = 100 * np.mean(np.array(own) < -HARM)
        table.append(
            [kind, method, str(len(own)), f"{np.mean(own):+.1f}", f"{min(own):+.0f}", f"{harmed:.0f}"]
        )
    print(console.table(table), end="\n\n")
    names = [root.name for root in roots]
    rows = dict.fromkeys(row for row, _ in shares)
    cells = [[row, *(f"{100 * np.mean(shares[row, name]):.1f}" for name in names)] for row in rows]
    print(console.table([["%", *names], *cells]))


if __name__ == "__main__":
    program.start(main)
