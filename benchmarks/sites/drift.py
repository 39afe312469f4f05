"""Measures `monitor` on batches of 40: its false alarms and the shifts it finds. Run it again to resume.

Each domain is the site in turn. A head is fitted on frozen features of half of each other domain, and is
monitored as it is, as an earlier release stored it, and after adapting to 60 labels from half of the site.
Batches come from the other halves. The rival is a Kolmogorov-Smirnov test on the confidence alone.
"""

import argparse
import collections
import io
import itertools
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFilter
from scipy import stats

from benchmarks import program
from benchmarks.sites import folds
from dgjax.data import Images, load_images
from dgjax.data.pixels import cache
from dgjax.inference import drift
from dgjax.model import linear
from dgjax.model.linear import Examples, Head
from dgjax.model.reference import HeldOut, Reference
from dgjax.runtime import console, storage
from dgjax.scoring.predictions import Predictions, concatenate
from dgjax.site import measuring, picking

VERSION = 1
RECORDS = pathlib.Path(__file__).parent.parent / "results" / "drift"
CHOSEN_ON = ("Mitosis", "RSSCN7")  # the test and its constants. The other sets had no part in that
IMAGES = 400  # of each domain
CORRUPTED = 80  # of those
BATCH = 40
SPLITS = 4  # of each domain into halves. Only the first has corrupted images
HARM = 0.1  # the loss of accuracy that must be noticed
CORRUPTIONS = {
    "blur": (0.7, 2),  # the radius in pixels
    "light": (0.6, 0.3),  # a factor
    "noise": (0.03, 0.1),  # the standard deviation
    "compression": (40, 10),  # JPEG's quality
    "resolution": (2,),  # a divisor
}
ROWS = {  # the kinds of case in each, and the alarm that counts
    "No change (false alarms)": (["unchanged"], "drift"),
    "One class only, taken for a change in the images": (["one class"], "images"),
    "Shifts that cost 10 points or more": ([*CORRUPTIONS, "domain"], "drift"),
    **{f"Of those, {kind}": ([kind], "drift") for kind in CORRUPTIONS},
    "Of those, another real domain": (["domain"], "drift"),
    "Shifts that cost less": (["harmless"], "drift"),
}

Counts = dict[str, dict[str, collections.Counter[str]]]  # by model, kind of case and alarm


class Sample(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(*(column[rows] for column in self))


class Domain(NamedTuple):
    clean: Sample
    originals: np.ndarray  # the rows that were corrupted
    corrupted: dict[str, np.ndarray]  # their features, by corruption


class Watched(NamedTuple):
    head: Head
    reference: Reference
    confidence: np.ndarray  # on the images behind the baselines, for the rival
    own: list[int]  # the domains that are no change


def corrupt(image: Image.Image, kind: str, level: Any, seed: int) -> Image.Image:
    if kind == "blur":
        return image.filter(ImageFilter.GaussianBlur(level))
    if kind == "resolution":
        return image.reduce(level).resize(image.size, Image.Resampling.BICUBIC)
    if kind == "compression":
        file = io.BytesIO()
        image.save(file, "JPEG", quality=level)
        return Image.open(file)
    pixels = np.asarray(image) / 255
    pixels = pixels * level if kind == "light" else np.random.default_rng(seed).normal(pixels, level)
    return Image.fromarray(np.round(255 * pixels.clip(0, 1)).astype(np.uint8))


def corrupted(images: Images, kind: str, level: Any) -> Images:
    files = [io.BytesIO() for _ in range(len(images))]
    for i, file in enumerate(files):
        image = Image.fromarray(cache.plain(images, i, folds.IMAGE_SIZE, folds.RESIZE))
        corrupt(image, kind, level, int(images.digests[i])).save(file, "BMP")
    return Images.from_bytes(images.name, images.classes, [file.getvalue() for file in files], images.labels)


def parts(groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A random part for each image. No group is divided, and no class is spread evenly."""
    numbers = np.unique_inverse(groups).inverse_indices
    return np.random.default_rng(seed).permutation(numbers.max() + 1)[numbers] % count


def embed(images: Images, backbone: str) -> Domain:
    images = images.take(np.argsort(images.digests)[:IMAGES])
    originals = np.flatnonzero(parts(images.groups, 2, 0))[:CORRUPTED]
    kinds = [(kind, level) for kind, levels in CORRUPTIONS.items() for level in levels]
    sets = [corrupted(images.take(originals), *each) for each in kinds]
    clean, *others = folds.frozen_features(backbone, [images, *sets])
    names = [f"{kind} {level}" for kind, level in kinds]
    return Domain(
        Sample(clean, images.labels, images.groups), originals, dict(zip(names, others, strict=True))
    )


def joined(samples: Sequence[Sample]) -> Sample:
    return Sample(*map(np.concatenate, zip(*samples, strict=True)))


def predict(head: Head, sample: Sample) -> Predictions:
    classes = [str(k) for k in range(len(head["bias"]))]
    logits = linear.logits(head, sample.features)
    return Predictions.of(classes, logits, groups=sample.groups, labels=sample.labels.astype(str))


def models(known: Sequence[Sample], site: int, random: np.random.Generator) -> dict[str, Watched]:
    sources = [i for i in range(len(known)) if i != site]
    validates = [parts(known[i].groups, 5, 0) == 0 for i in sources]
    train = [Examples(*known[i].take(~rows)[:2]) for i, rows in zip(sources, validates, strict=True)]
    validation = [known[i].take(rows) for i, rows in zip(sources, validates, strict=True)]
    head = folds.fitted(train, 1 + max(sample.labels.max() for sample in known))
    stored = Reference.of(train, [sample.features for sample in validation])
    assert stored
    held_out = [HeldOut(predict(head, sample), sample.features) for sample in validation]
    confidence = np.concatenate([each.table.confidence for each in held_out])

    shuffled = known[site].take(random.permutation(len(known[site].labels)))
    labelled = shuffled.take(np.arange(len(shuffled.labels)) < picking.COUNT)
    others = shuffled.take(np.arange(len(shuffled.labels)) >= picking.COUNT)
    classes = held_out[0].table.classes
    outcome = measuring.fit_and_measure(
        head, stored.classes, Examples(*labelled[:2]), labelled.groups, classes
    )
    table = concatenate([outcome.after, predict(outcome.head, others)])
    adapted = stored.with_sites([HeldOut(table, shuffled.features)])
    assert adapted
    return {
        "adapted": Watched(outcome.head, adapted, table.confidence, [site]),
        "as trained": Watched(head, stored.with_baselines(held_out), confidence, sources),
        "stored earlier": Watched(head, stored, confidence, sources),
    }


def cases(
    model: Watched, domains: Sequence[Domain], later: Sequence[Sample], split: int
) -> Iterator[tuple[str, Sample]]:
    """The kind of each case, and the images that its batches are drawn from."""

    def kind(name: str, before: Sample, after: Sample) -> str:
        loss = predict(model.head, before).correct.mean() - predict(model.head, after).correct.mean()
        return name if loss >= HARM - 1e-9 else "harmless"

    own = joined([later[i] for i in model.own])
    yield "unchanged", own
    for i, domain in enumerate(domains):
        if i not in model.own:
            yield kind("domain", own, later[i]), later[i]
            continue
        yield "unchanged", later[i]
        for label in np.flatnonzero(np.bincount(later[i].labels) >= BATCH / 2):
            yield "one class", later[i].take(later[i].labels == label)
        originals = domain.clean.take(domain.originals)
        for name, features in domain.corrupted.items() if split == 0 else ():
            sample = originals._replace(features=features)
            yield kind(name.split()[0], originals, sample), sample


def alarms(model: Watched, batch: Sample) -> dict[str, bool]:
    table = predict(model.head, batch).replace(distances=model.reference.distances(batch.features))
    found = drift.compare(model.reference, table, batch.features, adapted=False)
    p_values = drift.with_mix(found, model.reference)
    return {
        "batches": True,
        "judged": bool(p_values),
        "drift": min(p_values.values(), default=1) < drift.ALPHA,
        "images": min(found.p_values.values(), default=1) < drift.ALPHA,
        "rival": stats.ks_2samp(table.confidence, model.confidence).pvalue < drift.ALPHA,
    } | {test: p < drift.ALPHA for test, p in p_values.items()}


def measure(domains: Sequence[Domain]) -> Counts:
    """How many batches raised each alarm."""
    counts: Counts = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
    random = np.random.default_rng(0)
    for split in range(SPLITS):
        halves = [parts(domain.clean.groups, 2, split) for domain in domains]
        known = [domain.clean.take(half == 0) for domain, half in zip(domains, halves, strict=True)]
        later = [domain.clean.take(half == 1) for domain, half in zip(domains, halves, strict=True)]
        for site in range(len(domains)):
            for name, model in models(known, site, random).items():
                for kind, sample in cases(model, domains, later, split):
                    for _ in range(1 if kind == "one class" else 3):
                        found = alarms(model, sample.take(random.permutation(len(sample.labels))[:BATCH]))
                        counts[name][kind].update(alarm for alarm, raised in found.items() if raised)
    return counts


def read(folder: pathlib.Path, chosen_on: bool) -> Counts:
    """The counts of those sets together."""
    total: Counts = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
    for file in sorted(folder.glob("*/*.json")):
        if (file.parent.name in CHOSEN_ON) == chosen_on:
            for name, kinds in storage.read_record(file, "drift", VERSION)["counts"].items():
                for kind, counts in kinds.items():
                    total[name][kind].update(counts)
    return total


def table(folder: pathlib.Path = RECORDS, chosen_on: bool = False) -> list[list[str]]:
    """Each cell has the percentage of batches in which `monitor` finds drift, and then the rival."""
    total = read(folder, chosen_on)
    rows = [["Alarms, %: `monitor` / KS", *(name.capitalize() for name in total)]]
    for title, (kinds, alarm) in ROWS.items():
        sums = [sum((own[kind] for kind in kinds), collections.Counter()) for own in total.values()]
        rows.append([title, *(_cell(counts, alarm) for counts in sums)])
    return rows


def _cell(counts: Mapping[str, int], alarm: str) -> str:
    size = counts["batches"]
    return f"{100 * counts[alarm] / size:.1f} / {100 * counts['rival'] / size:.1f}" if size else "-"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sites.drift", description=__doc__)
    parser.add_argument("data", nargs="+", type=pathlib.Path, help="folders of <domain>/<class>/<image>")
    parser.add_argument("--records", type=pathlib.Path, default=RECORDS)
    args = parser.parse_args(argv)
    for root, backbone in itertools.product(args.data, folds.BACKBONES):
        path = args.records / root.name / f"{backbone}.json"
        if not path.exists():
            domains = [embed(images, backbone) for images in load_images(root)]
            storage.write_record(path, "drift", VERSION, {"counts": measure(domains)})
    for chosen_on, title in {True: "The sets that chose the test", False: "The others"}.items():
        print(title, console.table(table(args.records, chosen_on)), sep="\n")


if __name__ == "__main__":
    program.start(main)
