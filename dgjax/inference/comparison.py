"""One or more models on the same images, and their scores in words, for the terminal and the page alike."""

import collections
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dgjax.inference.evaluation import Evaluation
from dgjax.inference.labels_seen import NO_RECORD
from dgjax.model import Model
from dgjax.runtime import words
from dgjax.scoring import paired
from dgjax.scoring.metrics import Score

Compared = Mapping[str, Evaluation]  # by a short name. The others are compared with the first
TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity (positive: {positive})",
    "specificity": "specificity",
    "auroc": "AUROC",
    "unfamiliar": "unfamiliar",
    "coverage": "answered",
    "answered_error": "wrong, of those answered",
}
CLASS_TITLES = {"precision": "precision", "recall": "recall", "f1": "F1", "auroc": "AUROC"}


def named(evaluations: Sequence[Evaluation]) -> Compared:
    """Names that clash are numbered."""
    names = [model_name(each.model) for each in evaluations]
    counts = collections.Counter(names)
    numbered = [f"{name} ({i})" if counts[name] > 1 else name for i, name in enumerate(names, 1)]
    return dict(zip(numbered, evaluations, strict=True))


def model_name(model: Model) -> str:
    """Its folder's own name, or the start of its stage's."""
    folder = pathlib.PurePath(model.path or "model")
    if folder.match("stages/*-*/model"):
        algorithm, _, key = folder.parent.name.rpartition("-")
        return f"{algorithm}-{key[:6]}"
    return folder.name or "model"


def gains(compared: Compared) -> dict[str, Score]:
    """Each later model's accuracy less the first's."""
    first, *others = compared
    return {name: paired.accuracy_gain(compared[name].table, compared[first].table) for name in others}


def percent(share: float) -> str:
    """Only all is 100.0%, and only none is 0.0%."""
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def interval(score: Score) -> str:
    return f"{percent(score.low)} to {percent(score.high)}"


def unit(scores: Mapping[str, Any]) -> str:
    """What the scores count."""
    return "group" if scores["by_group"] else "image"


def counted(score: Score, unit: str) -> str:
    images = words.count(score.images, unit)
    return images if score.groups == score.images else f"{images} in {words.count(score.groups, 'group')}"


def by_class(scores: Mapping[str, Any]) -> list[list[str]]:
    """A table of each class's scores, with their intervals."""
    rows = [["class", f"{unit(scores)}s", *CLASS_TITLES.values()]]
    for name, own in scores["classes"].items():
        found = [Score(**own[key]) if key in own else None for key in CLASS_TITLES]
        cells = [
            f"{percent(each.value)} ({each.low:.0%} to {each.high:.0%})" if each else "-" for each in found
        ]
        rows.append([name, f"{own['recall']['images'] if 'recall' in own else 0:,}", *cells])
    return rows


def _measures(scores: Mapping[str, Any]) -> dict[str, Score]:
    """Every score that has an interval, by its title."""
    intervals = scores["intervals"]
    found = {title.format_map(scores): intervals[key] for key, title in TITLES.items() if key in intervals}
    if len(scores.get("domains", ())) > 1:
        found |= {
            f"accuracy on {name}": each["intervals"]["accuracy"] for name, each in scores["domains"].items()
        }
    return {title: Score(**each) for title, each in found.items()}


def side_by_side(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Score | None]]:
    """For each title, every model's score, or None where it has none."""
    found = [_measures(scores) for scores in columns]
    titles = dict.fromkeys(title for each in found for title in each)
    return {title: [each.get(title) for each in found] for title in titles}


def verdicts(compared: Compared) -> Iterator[str]:
    first = next(iter(compared))
    for name, gain in gains(compared).items():
        if gain.low > 0:
            verdict = f"{name} is more accurate than {first}"
        elif gain.high < 0:
            verdict = f"{name} is less accurate than {first}"
        else:
            verdict = f"These images cannot tell {name} from {first}"
        value, low, high = (f"{100 * each:+.1f}" for each in gain[:3])
        yield f"{verdict}: {value} points on the same images (95% interval {low} to {high})."


def sources_among(evaluation: Evaluation) -> list[str]:
    return [name for name in evaluation.scores["domains"] if name in evaluation.model.spec.sources]


def caveats(compared: Compared) -> Iterator[str]:
    """What a reader must know before trusting the scores."""
    for name, evaluation in compared.items():
        subject = name if len(compared) > 1 else "The model"
        scores = evaluation.scores
        if len(scores["recall"]) > 1 and scores["accuracy"] <= scores["guessing_accuracy"]:
            yield f"{subject} does no better here than always guessing the commonest class."
        if strangers := [label for label in scores["recall"] if label not in evaluation.model.spec.classes]:
            yield f"{subject} has no class {words.listed(strangers)}, so those images count as wrong."
        if sources := sources_among(evaluation):
            names = words.listed(sources)
            yield f"{subject} was trained on {names}, so its accuracy there says nothing of a new domain."
        if "uses_target" in scores:
            yield f"{subject} uses the target: {scores['uses_target']}."
        if seen := scores.get("labels_seen"):
            yield f"Left out: {words.count(seen, 'image')} whose picture or patient {name} has seen."
        if scores.get("labels_seen", 0) is None:
            yield NO_RECORD.format(subject)
        if point := (evaluation.model.card.get("expected") or {}).get("operating_point"):
            yield f"{subject} has a threshold for {point['class']}, so its probabilities are not calibrated."
        if evaluation.model.card.get("unknown_sources"):
            yield f"{subject}'s sources are unknown, so it may have been trained on these images."
