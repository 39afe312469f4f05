"""The five benchmarks: their names in every layout, and their published counts."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from dgjax.data.names import loose_key
from dgjax.runtime.words import count


@dataclasses.dataclass(frozen=True)
class Benchmark:
    name: str
    counts: Mapping[str, int]  # published, under DomainBed's folder names
    class_count: int
    classes: tuple[str, ...] = ()  # in the order that numbered folders use, where they are few
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by `loose_key`
    folders: tuple[str, ...] = ()  # what else its folder is called, by `loose_key`
    numbered_domains: bool = False  # a copy on the hub numbers its domains, in sorted order
    keep_truncated: bool = False  # DomainBed trains on what is left of truncated JPEG files
    defined_by_lists: bool = False  # its archives hold more images than its lists and published counts

    def domain(self, name: str) -> str | None:
        """The usual name of the domain that `name` stands for."""
        return ({loose_key(domain): domain for domain in self.counts} | dict(self.aliases)).get(
            loose_key(name)
        )

    def is_called(self, name: str) -> bool:
        return loose_key(name) in (loose_key(self.name), *self.folders)

    def usual_domains(self, found: Sequence[str], holder: str) -> dict[str, str]:
        """The usual name of each domain. A whole copy has no others, so those are then left out."""
        if self.numbered_domains and found == [str(i) for i in range(len(self.counts))]:
            return dict(zip(found, sorted(self.counts), strict=True))
        usual = {name: self.domain(name or holder) for name in found}
        is_whole = set(usual.values()) >= set(self.counts)
        return {name: usual[name] or name for name in found if usual[name] or not is_whole}

    def usual_classes(self, labels: Sequence[str]) -> dict[str, str]:
        for base, proof in ((0, 0), (1, len(self.classes))):
            numbered = {str(number): name for number, name in enumerate(self.classes, base)}
            if numbered.keys() >= set(labels) and str(proof) in labels:
                return numbered
        known = {loose_key(name): name for name in self.classes}
        return {label: known.get(loose_key(label), label) for label in labels}


_LOCATIONS = {"100": 4879, "38": 9767, "43": 4020, "46": 6122}
PACS = Benchmark(
    "pacs",
    {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
    7,
    ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
    {"art": "art_painting"},
)
VLCS = Benchmark(
    "vlcs",
    {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
    5,
    ("bird", "car", "chair", "dog", "person"),
    {"caltech": "Caltech101", "sun": "SUN09", "pascal": "VOC2007", "voc": "VOC2007", "pascalvoc": "VOC2007"},
    keep_truncated=True,
)
OFFICE_HOME = Benchmark(
    "office_home",
    {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
    65,
    aliases={"real": "Real World"},
    folders=("officehomedataset10072016", "officehomedg"),
)
TERRA_INCOGNITA = Benchmark(
    "terra_incognita",
    {f"location_{number}": images for number, images in _LOCATIONS.items()},
    10,
    ("bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel"),
    {prefix + number: f"location_{number}" for number in _LOCATIONS for prefix in ("", "l")},
    folders=("terra",),
)
DOMAINNET = Benchmark(
    "domainnet",
    {
        "clipart": 48129,
        "infograph": 51605,
        "painting": 72266,
        "quickdraw": 172500,
        "real": 172947,
        "sketch": 69128,
    },
    345,
    aliases={"clip": "clipart", "info": "infograph", "paint": "painting", "quick": "quickdraw"},
    numbered_domains=True,
    defined_by_lists=True,
)
BENCHMARKS = (PACS, VLCS, OFFICE_HOME, TERRA_INCOGNITA, DOMAINNET)


def named(name: object) -> Benchmark | None:
    """The benchmark called `name`. A path, such as `./pacs`, is not a name."""
    if not isinstance(name, str):
        return None
    plain = name.replace("_", "").replace("-", "").replace(" ", "").isalnum()
    return next((benchmark for benchmark in BENCHMARKS if plain and benchmark.is_called(name)), None)


def recognise(domains: Iterable[str]) -> Benchmark | None:
    """The benchmark that has exactly these domains, for data that was given by its path."""
    domains = list(domains)
    for benchmark in BENCHMARKS:
        if sorted(benchmark.domain(name) or "" for name in domains) == sorted(benchmark.counts):
            return benchmark
    return None


def differences(benchmark: Benchmark, counts: Mapping[str, int], classes: int) -> list[str]:
    """How a copy differs from the published benchmark, in words."""
    found = [
        f"{domain} has {count(counts.get(domain, 0), 'image')}, not {benchmark.counts.get(domain, 0):,}"
        for domain in sorted({*counts, *benchmark.counts})
        if counts.get(domain, 0) != benchmark.counts.get(domain, 0)
    ]
    if classes != benchmark.class_count:
        found.append(f"it has {count(classes, 'class')}, not {benchmark.class_count}")
    return found
