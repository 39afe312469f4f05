"""`analyze`: runs the analyses that apply to a model, and writes their figures and numbers to one folder."""

import os
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epath
from threadpoolctl import threadpool_limits

from dgjax.analysis import distances, drawing, global_mask, mapped, masks, mistakes, removed, tsne
from dgjax.analysis.study import Finding, NotApplicableError, Study, sample
from dgjax.data import Data, Images
from dgjax.data.images import join
from dgjax.errors import ConfigError, DataError, unknown
from dgjax.inference.evaluation import Labelled, check_classes, read_labelled
from dgjax.model import Model, saving
from dgjax.runtime import outputs, storage
from dgjax.runtime.console import log, show_logs

ANALYSIS_VERSION = 1
RECORD = "analysis.json"
ANALYSES: dict[str, Callable[[Study], Finding]] = {
    "class_accuracy": mistakes.class_accuracy,
    "confusion": mistakes.confusion,
    "tsne": tsne.tsne,
    "tsne_target": tsne.tsne_target,
    "masks": masks.masks,
    "masked_share": global_mask.masked_share,
    "mapped": mapped.mapped,
    "removed": removed.removed,
    "source_distance": distances.source_distance,
    "target_distance": distances.target_distance,
}

Record = dict[str, Any]


def analyze(
    model: Model,
    images: Data | Labelled,
    *,
    baseline: Model | None = None,
    out: storage.PathLike | None = None,
    only: str | Sequence[str] | None = None,
    images_per_domain: int | None = 400,
    seed: int = 0,
    overwrite: bool = False,
) -> Record:
    """Writes NAME.png and NAME.svg for each analysis, and returns what it writes to analysis.json.

    Args:
        model: The model to look at. Domains that it was not trained on are the targets.
        images: A path to labelled images, what `load_data` returns, or one or more sets of images.
        baseline: The model to compare features with. A masked model's default is itself, unmasked.
        out: The folder to write to. By default, `MODEL-analysis` beside the model's folder.
        only: The analyses to run, as names or one text with commas. By default, all that apply.
        images_per_domain: The size of each domain's random sample, or None for all its images.
        seed: Seeds that sample and everything after it.
        overwrite: Replaces files that have a figure's name and are not from an earlier analysis.
    """
    names, folder = check_options(model, baseline, out, only, images_per_domain, seed, overwrite)
    show_logs()
    domains = _domains(model, images)
    samples = {each.name: sample(each, images_per_domain, seed) for each in domains}
    study = Study(model, baseline, samples, int(seed))
    about = _about(study, domains)
    earlier = _earlier(folder, about)
    log.info(
        "sources: %s; targets: %s", *(", ".join(each) or "none" for each in (study.sources, study.targets))
    )
    if model.card.get("unknown_sources"):
        log.warning("The model's sources are unknown, so it may have seen the domains that count as targets.")
    results = earlier.get("results", {})
    skipped = earlier.get("skipped", {})
    record = _write(folder, about, results, skipped)  # an unwritable folder shows before any work is done
    for name in names:
        try:
            results[name] = _run(name, study, folder)
        except NotApplicableError as reason:
            skipped[name] = str(reason)
        record = _write(folder, about, results, skipped)
    return {"format": "dgjax.analysis", "version": ANALYSIS_VERSION} | record | {"folder": str(folder)}


def check_options(
    model: Model,
    baseline: Model | None,
    out: storage.PathLike | None,
    only: Any,
    images_per_domain: Any,
    seed: Any,
    overwrite: bool,
) -> tuple[list[str], epath.Path]:
    """The analyses to run and the folder to write to."""
    if not isinstance(model, Model) or not isinstance(baseline, Model | None):
        raise ConfigError("analyze takes models, not their folders. Open a folder with dgjax.load.")
    known = baseline is not None and baseline.spec.sources and model.spec.sources  # an import has none
    if baseline is not None and known and set(baseline.spec.sources) != set(model.spec.sources):
        raise ConfigError(
            f"The baseline was trained on {', '.join(baseline.spec.sources)} and the model on "
            f"{', '.join(model.spec.sources)}. Give a baseline with the model's sources."
        )
    if images_per_domain is not None and not (_is_whole(images_per_domain) and images_per_domain >= 1):
        raise ConfigError(f"The images per domain must be a whole number above 0, not {images_per_domain!r}.")
    if not (_is_whole(seed) and 0 <= seed < 2**32):
        raise ConfigError(f"seed must be a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    if not out and model.path is None:
        raise ConfigError("This model has no folder to put its analysis beside. Pass out=FOLDER.")
    names = _chosen(only)
    folder = storage.resolve(out or f"{model.path}-analysis")
    check_outside(folder, [each.path for each in (model, baseline) if each is not None and each.path])
    drawn = _stored(folder).get("results", {})
    for name in sorted(set(names) - drawn.keys()):
        for kind in drawing.FORMATS:
            outputs.check_output(folder / f"{name}.{kind}", "figure", overwrite=overwrite)
    return names, folder


def check_outside(folder: epath.Path, models: Sequence[str]) -> None:
    """Figures show real images and the record names domains, and a model's folder gets handed on."""
    real = pathlib.Path(os.path.realpath(folder))
    if saving.holds_a_model(folder) or any(real.is_relative_to(os.path.realpath(path)) for path in models):
        raise ConfigError(
            f"{folder} is in a model's folder, which must hold no images. Choose a folder outside it."
        )


def _stored(folder: epath.Path) -> Record:
    return (
        storage.read_record(folder / RECORD, "analysis", ANALYSIS_VERSION)
        if (folder / RECORD).exists()
        else {}
    )


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _chosen(only: str | Sequence[str] | None) -> list[str]:
    if only is None:
        return list(ANALYSES)
    names = [name.strip() for name in only.split(",")] if isinstance(only, str) else list(only) or [""]
    for name in names:
        if name not in ANALYSES:
            raise ConfigError(unknown("analysis", name, ANALYSES))
    return [name for name in ANALYSES if name in names]


def _domains(model: Model, images: Data | Labelled) -> list[Images]:
    """Whole domains in the order of their names, so that a `Data` and its path give the same analysis."""
    domains = _unsplit(images) if isinstance(images, Data) else read_labelled(model, images)
    if not domains or not all(isinstance(each, Images) and len(each) for each in domains):
        raise DataError("Give one path, what load_data returns, or sets of images of which none is empty.")
    if len({each.name for each in domains}) < len(domains):
        raise DataError("Two sets of images have one name. Give each domain once.")
    for each in domains:
        check_classes(model, each)
    return sorted(domains, key=lambda each: each.name)


def _unsplit(data: Data) -> list[Images]:
    parts = [*data.sources.train, *data.sources.validation, *data.targets, *data.target_holdouts]
    domains = {part.name: [each for each in parts if each.name == part.name] for part in parts}
    return [join(own).named(name) for name, own in domains.items()]


def _about(study: Study, domains: Sequence[Images]) -> Record:
    """All that the results depend on."""

    def described(model: Model) -> Record:
        weights = storage.digest([repr(model.spec), saving.fingerprint(model)])
        return {
            "algorithm": model.card.get("algorithm"),
            "stage": model.card.get("stage"),
            "weights": weights,
        }

    def sampled(whole: Images) -> Record:
        part = study.samples[whole.name]
        role = study.role(whole.name)
        facts = {"role": role, "images": len(part), "of": len(whole), "fingerprint": part.fingerprint}
        adapts = role == "target" and any(m and m.spec.head.adapts for m in (study.model, study.baseline))
        return facts | ({"context": "its own sample, unlabelled"} if adapts else {})

    unmasked = "unmasked" if study.model.spec.masks else None
    return {
        "model": described(study.model),
        "baseline": described(study.baseline) if study.baseline else unmasked,
        "seed": study.seed,
        "domains": {whole.name: sampled(whole) for whole in domains},
    }


def _earlier(folder: epath.Path, about: Record) -> Record:
    """The folder's analysis if it is of the same models and images. Another one's figures are removed."""
    record = _stored(folder)
    if not record or all(record.get(key) == value for key, value in about.items()):
        return record
    log.info("replacing the analysis in %s, which was of other images or models", folder)
    try:
        for name in ANALYSES.keys() & record.get("results", {}):
            for kind in drawing.FORMATS:
                (folder / f"{name}.{kind}").unlink(missing_ok=True)
    except OSError as error:
        raise storage.cannot_write(folder, error) from error
    return {}


def _run(name: str, study: Study, folder: epath.Path) -> Record:
    # t-SNE's result would depend on the number of threads, and the matrices are too small to gain by them.
    with drawing.style(), threadpool_limits(1):
        finding = ANALYSES[name](study)
        targets = [domain for domain in study.targets if domain in finding.domains]
        files = drawing.render(finding.figure, finding.title, targets)
    for kind, content in files.items():
        storage.write_bytes(folder / f"{name}.{kind}", content)
    log.info("drew %s", name)
    return {
        "title": finding.title,
        "uses_target": bool(targets),
        "summary": finding.summary,
    } | finding.numbers


def _write(folder: epath.Path, about: Record, results: Record, skipped: dict[str, str]) -> Record:
    results = {name: results[name] for name in ANALYSES if name in results}
    figures = [{"name": n, "title": r["title"], "uses_target": r["uses_target"]} for n, r in results.items()]
    record = about | {"figures": figures, "skipped": skipped, "results": results}
    storage.write_record(folder / RECORD, "analysis", ANALYSIS_VERSION, record)
    return record
