"""A work folder's records, read as runs that a report can compare. Nothing here needs JAX.

results/    one file for each scored run
folds/      the same for the runs of leave-one-domain-out cross-validation
sweeps/     what each sweep planned, so that a run which never finished is seen to be missing
failures/   why a planned run stopped
"""

import contextlib
import dataclasses
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from etils import epath

from dgjax.data import benchmarks
from dgjax.experiments import records
from dgjax.experiments.records import RESULT_VERSION, Result, without_additions
from dgjax.runtime import storage
from dgjax.runtime.console import log
from dgjax.runtime.settings import flat

SWEEP_VERSION = 1
FAILURE_VERSION = 1
RESULTS = "results"
FOLDS = "folds"
SWEEPS = "sweeps"
FAILURES = "failures"
UNKNOWN_SOURCES = "rests on a model whose sources are unknown, which may have seen the target"


@dataclass(frozen=True, order=True)
class Setup:
    """What runs must share to stand in one table."""

    dataset: str
    protocol: str
    backbone: str
    weights: str = ""
    image_size: int = 0
    resize: str = ""
    sources: tuple[str, ...] = ()  # empty when they are all the domains but the target
    fingerprint: str = ""
    domains: tuple[str, ...] = ()
    differs_from_published: bool = False
    network: str = ""  # a hash of the weights' file, or of the code of a user's backbone
    other_names: tuple[str, ...] = ()  # under which some of its runs knew the same data or weights

    @property
    def test_images(self) -> tuple[str, str]:
        """Runs that share it, a target and a seed are scored on the same images."""
        return self.fingerprint or self.dataset, self.protocol


@dataclass(frozen=True, eq=False)
class Run:
    """One candidate model on one target."""

    setup: Setup
    method: str
    target: str
    seed: int
    status: Literal["finished", "missing", "failed"] = "finished"
    accuracy: float | None = None
    scores: Mapping[str, float | None] = field(default_factory=dict)  # what each selection rule maximises
    replicate: str = ""  # equal for runs that repeat each other on other seeds
    settings: Mapping[str, Any] = field(default_factory=dict)  # by dotted name
    code: str = ""  # a hash of the user's own algorithms in it
    stage: str | None = None
    base_stage: str | None = None
    base_accuracy: float | None = None
    calibration_error: float | None = None
    seconds: float | None = None  # of training, its parents' included
    caveat: str | None = None
    error: str | None = None
    command: str | None = None
    path: epath.Path | None = None  # of its result
    balanced_accuracy: float | None = None
    guessing_accuracy: float | None = None
    effective_images: float | None = None  # of the target, with each group counted once
    point: str = ""  # equal for the settings that a random search starts from, and for its draws
    drawn: bool = False
    trial: int = 0  # the number of its draw
    kept_out: int = 0  # target images that share a patient or a picture with the sources, and are not scored
    variant: tuple[str, ...] = ()  # in an ablation, the settings that name its row
    adapted: bool = False  # to the target, by a sweep, which keeps no such model

    @property
    def validation_accuracy(self) -> float | None:
        return self.scores.get("source")


def method_name(settings: Mapping[str, Any]) -> str:
    """`dispel:coral` for DISPEL on CORAL. ERM as a base goes without saying."""
    base = settings.get("base")
    inner = "erm" if base is None else method_name(base) if isinstance(base, dict) else "saved model"
    return settings["name"] if inner == "erm" else f"{settings['name']}:{inner}"


def search_name(settings: Mapping[str, Any]) -> str:
    """Names the random search that starts from these settings."""
    return storage.digest(["search", without_additions(settings)])


def failure_path(workdir: epath.Path, result: str) -> epath.Path:
    return workdir / FAILURES / result.replace("/", "-")


def failure_of(workdir: epath.Path, result: str) -> str | None:
    """Why a planned run stopped, if it did."""
    record = storage.sound_record(failure_path(workdir, result), "failure", FAILURE_VERSION)
    return record.get("error") if record else None


def read_runs(workdir: epath.Path, only: Collection[str] | None = None) -> list[Run]:
    """Every finished or planned run, in the order that wins ties. `only` names the results to keep."""
    planned = _planned(workdir)
    finished = {f"{RESULTS}/{path.name}" for path in _files(workdir / RESULTS)}
    names = dict.fromkeys([*(name for name in planned if name.startswith(RESULTS)), *sorted(finished)])
    folds = _fold_accuracies(workdir)
    found: list[Run] = []
    for name in names if only is None else [name for name in only if name in names]:
        entry = planned.get(name, {})
        scored = []
        with _unless_damaged(workdir / name):
            scored = list(_finished(workdir / name, entry, folds)) if name in finished else []
        with _unless_damaged(workdir / SWEEPS):
            found += list(_absent(workdir, entry)) if entry and not scored else scored
    runs: dict[Any, Run] = {}
    for run in _under_one_name(found):  # one stage may be scored on a target both alone and beside another
        key = run.setup, run.stage, run.target
        if key not in runs or runs[key].status != "finished":
            runs[key] = run
    return list(runs.values())


def _under_one_name(runs: Sequence[Run]) -> list[Run]:
    """Gives one setup to the runs whose data or weights differ only in what they were called."""

    def nameless(setup: Setup) -> Setup:
        return dataclasses.replace(setup, dataset="", weights="" if setup.network else setup.weights)

    setups = sorted({run.setup for run in runs})
    merged = {}
    for setup in setups:
        first, *others = (each for each in setups if nameless(each) == nameless(setup))
        names = {name for each in others for name in (each.dataset, each.weights)}
        merged[setup] = dataclasses.replace(
            first, other_names=(*sorted(names - {first.dataset, first.weights}),)
        )
    return [dataclasses.replace(run, setup=merged[run.setup]) for run in runs]


def _files(folder: epath.Path) -> list[epath.Path]:
    return sorted(folder.glob("*.json")) if folder.is_dir() else []


@contextlib.contextmanager
def _unless_damaged(path: epath.Path) -> Iterator[None]:
    """One damaged record must not hide all the others."""
    try:
        yield
    except storage.Damaged:
        log.warning("%s is damaged, and is left out. Run its command again.", path)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        log.warning("%s is damaged (%r), and is left out. Delete it, and run its command again.", path, error)


def _planned(workdir: epath.Path) -> dict[str, Result]:
    entries: dict[str, Result] = {}
    for path in _files(workdir / SWEEPS):
        with _unless_damaged(path):
            entries |= {
                run["result"]: run for run in storage.read_record(path, "sweep", SWEEP_VERSION)["runs"]
            }
    return entries


def _fold_accuracies(workdir: epath.Path) -> dict[tuple[str, frozenset[str], str], float]:
    accuracies = {}
    for path in _files(workdir / FOLDS):
        with _unless_damaged(path):
            fold = storage.read_record(path, "result", RESULT_VERSION)
            accuracies[_candidate(fold), frozenset(fold["sources"]), fold["target"]] = fold["accuracy"]
    return accuracies


def _candidate(record: Result) -> str:
    """What a run shares with its folds."""
    shared = [record[name] for name in ("seed", "protocol", "image_size", "resize")]
    settings = _settings(record)["base"] if "adapted" in record else _settings(record)
    code = {name: value for name, value in record.get("contents", {}).items() if name != "settings"}
    return storage.digest([shared, without_additions(settings), code, _fingerprint(record["data"])])


def _settings(record: Result) -> Result:
    """With a hash in the place of each path, since a file can move or be replaced."""
    return record.get("contents", {}).get("settings", record["settings"])


def _innermost(settings: Result) -> Result:
    return _innermost(settings["base"]) if isinstance(settings.get("base"), dict) else settings


def _finished(path: epath.Path, entry: Result, folds: Mapping[Any, float]) -> Iterator[Run]:
    result = records.read_result(path)
    candidate = _candidate(result)
    sources = frozenset(result["sources"])
    keys = [(candidate, sources - {name}, name) for name in sources]
    held_out = [folds[key] for key in keys if key in folds]
    scores = {
        "source": result["validation_accuracy"],
        "leave-one-out": statistics.fmean(held_out) if len(held_out) == len(sources) else None,
    }
    caveats = [f"uses the target: {result['uses_target']}"] if result["uses_target"] else []
    if result.get("unknown_sources"):
        caveats.append(UNKNOWN_SOURCES)
    for target, scored in result["targets"].items():
        yield dataclasses.replace(
            _run(result, entry, target),
            accuracy=float(scored["accuracy"]),
            scores=scores | {"oracle": scored.get("holdout_accuracy", scored["accuracy"])},
            base_stage=result.get("base_stage"),
            base_accuracy=result.get("base_accuracy") if len(result["targets"]) == 1 else None,
            calibration_error=scored["calibration_error"],
            seconds=sum(result["stage_seconds"].values()),
            caveat=" and ".join(caveats) or None,
            path=path,
            balanced_accuracy=scored["balanced_accuracy"],
            guessing_accuracy=scored["guessing_accuracy"],
            effective_images=scored.get("effective_images"),
            kept_out=scored.get("kept_out", 0),
        )


def _absent(workdir: epath.Path, entry: Result) -> Iterator[Run]:
    error = failure_of(workdir, entry["result"])
    for target in entry["targets"]:
        yield dataclasses.replace(
            _run(entry, entry, target), status="failed" if error else "missing", error=error
        )


def _run(record: Result, entry: Result, target: str) -> Run:
    return Run(
        _setup(record, target),
        method_name(record["settings"]),
        target,
        int(record["seed"]),
        replicate=entry.get("search") or storage.digest(without_additions(_settings(record))),
        settings=flat(_settings(record)),
        point=entry.get("search") or search_name(_settings(record)),
        drawn=bool(entry.get("search")),
        trial=entry.get("trial", 0),
        adapted="adapted" in record,
        code=record.get("contents", {}).get("code", ""),
        stage=record["stage"],
        command=entry.get("command") or record["command"],
    )


def _setup(record: Result, target: str) -> Setup:
    data = record["data"]
    weights = _innermost(record["settings"]).get("weights", "")
    content = _innermost(_settings(record)).get("weights", "")
    file = content.removeprefix("sha256:") if content != weights else ""
    every_other = {*record["sources"], target} == set(data["counts"])
    return Setup(
        dataset=record["dataset"],
        protocol=record["protocol"],
        backbone=record["backbone"],
        weights=weights,
        image_size=record["image_size"],
        resize=record["resize"].removesuffix(":whole"),  # every new model decodes so
        sources=() if every_other else tuple(record["sources"]),
        fingerprint=_fingerprint(data),
        domains=tuple(data["counts"]),
        differs_from_published=bool(data["differs_from_published"]) or _is_partial_benchmark(data),
        network=record.get("contents", {}).get("backbone", "") + file,
    )


def _fingerprint(data: Result) -> str:
    """Of the images, and of whatever else decides how they are split."""
    splitting = [data[name] for name in ("groups", "test_images") if data.get(name)]
    return storage.digest([data["fingerprint"], *splitting]) if splitting else data["fingerprint"]


def _is_partial_benchmark(data: Result) -> bool:
    """Data that was given by its path has not been compared with the benchmark whose domains it has."""
    benchmark = benchmarks.recognise(data["counts"])
    if benchmark is None:
        return False
    counts = {benchmark.domain(name) or name: images for name, images in data["counts"].items()}
    return bool(benchmarks.differences(benchmark, counts, data.get("classes", benchmark.class_count)))


def outcomes(run: Run) -> records.Outcomes | None:
    """They are read again when needed, since a large sweep's would not fit in memory together."""
    if run.path is None:
        return None
    with _unless_damaged(run.path):
        return records.outcomes(storage.read_record(run.path, "result", RESULT_VERSION), run.target)
    return None
