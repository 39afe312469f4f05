"""A model's card: the part that may be handed on, and its Markdown. Programs read `card.json`."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dgjax.nets.backbones import BUILT_IN, REGISTERED
from dgjax.runtime import hub
from dgjax.runtime.words import count, listed, markdown_table, markdown_text

Card = Mapping[str, Any]
FACTS = {
    "Classes": "classes",
    "Trained on": "sources",
    "Data set": "dataset",
    "Protocol": "protocol",
    "Started from": "pretrained",
    "Seed": "seed",
}
STEPS = {"Steps": "steps", "Step kept": "selected_step"}
DETAILS = {
    "Chosen": "chosen",
    "Settings": "settings",
    "Versions": "versions",
    "Hardware": "hardware",
}
HEADING = "# Image classifier:"
LEFT_OUT = "(path left out)"
PRIVATE = ("command", "original", "labelled")  # in stored cards: a command line, a path, and images' hashes
NAMES = (
    *("classes", "added_classes", "sources", "validation", "targets"),
    *("expected", "before", "tables", "descriptions", "prompt"),
)
PUBLIC_WEIGHTS = {"default", "none", REGISTERED, *(backbone.weights for backbone in BUILT_IN.values())}
_PATH_KEY = re.compile(r"(^|_)(pretrained|weights|base|path|file|folder|dir|root)$")
_PATH_START = re.compile(r"[/\\~]|\.\.?[/\\]|[A-Za-z]:[/\\]|\w+://")
_HASH = re.compile(r"(sha256:)?[0-9a-f]{16,}")


def public(card: Card) -> dict[str, Any]:
    """The card with no path, command line or image's hash. Every card that is written passes through this."""
    kept = {key: value for key, value in card.items() if key not in PRIVATE}
    if "adapted" in card:
        kept["adapted"] = {key: value for key, value in card["adapted"].items() if key not in PRIVATE}
    return _without_paths(kept, "")


def _without_paths(value: Any, key: str) -> Any:
    if key in NAMES:
        return value
    if isinstance(value, Mapping):
        return {name: _without_paths(each, str(name)) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(each, key) for each in value]
    return LEFT_OUT if isinstance(value, str) and _is_path(value, key) else value


def _is_path(text: str, key: str) -> bool:
    """`folder/name` is a hub id, unless there is such a file."""
    if not text or text in PUBLIC_WEIGHTS or _HASH.fullmatch(text):
        return False
    if _PATH_START.match(text) or (re.search(r"[/\\]|\.[A-Za-z]", text) and os.path.exists(text)):
        return True
    return bool(_PATH_KEY.search(key)) and (key == "base" or not hub.is_id(text))


def markdown(card: Card) -> str:
    return "\n\n".join(_blocks(card)) + "\n"


def _blocks(card: Card) -> Iterator[str]:
    yield f"{HEADING} {markdown_text(str(card.get('algorithm', 'made with dgjax')))}"
    shown = FACTS | (STEPS if card.get("steps") else {})
    facts = [[title, _words(card[key])] for title, key in shown.items() if card.get(key) not in (None, [])]
    if facts:
        yield markdown_table([["Fact", "Value"], *facts])
    yield "## Accuracy"
    yield from map(markdown_text, estimate_sentences(card))
    scores = [*_scores(card, "targets", "unseen")]
    if "distilled" in card:
        yield _distilled(card["distilled"])
    else:  # a student's validation scores are its agreement with the teacher
        scores = [*_scores(card, "validation", "a source's validation images"), *scores]
    if scores:
        yield markdown_table([["Domain", "Role", "Images", "Accuracy"], *scores])
    if card.get("trained_on_validation") and card.get("validation"):
        yield "Validation scores come from a copy that was trained without those images."
    if not card.get("targets") and "expected" not in card:
        yield "This card has no score on an unseen domain. Measure one with dgjax evaluate."
    if card.get("unknown_sources"):
        yield "Its sources are unknown, so it may have been trained on any image that it is scored on."
    if card.get("uses_target"):
        what = "This model uses" if "adapted" in card or "distilled" in card else "These scores use"
        yield f"{what} the target: {markdown_text(card['uses_target'])}."
    for title, key in DETAILS.items():
        if value := card.get(key):
            text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
            yield f"## {title}\n\n" + "\n".join(f"    {line}" for line in text.splitlines())


def _distilled(about: Card) -> str:
    return (
        f"It gives its teacher's answer on {about['agreement']:.0%} ({_range(about)}) of "
        f"{count(about['held_out'], 'image')} that it did not train on, and was {about['speedup']:.1f} times "
        "as fast. The teacher's accuracy does not carry over."
    )


def estimate_sentences(card: Card) -> Iterator[str]:
    """Sentences on a new domain, from a card or a result of the recipe."""
    if "expected" not in card:
        return
    expected = card["expected"]
    if expected is None:
        yield (
            "With one source, the recipe cannot estimate its accuracy on a new domain, calibrate for one, or "
            "abstain. Add images from a second site, camera or period, as another domain."
        )
        return
    if "site_images" in expected:
        yield from _at_the_site(expected, card.get("adapted", {}).get("before"))
        return
    each = listed((f"{name} {_score(own)}" for name, own in expected["held_out"].items()), 20, "; ")
    before = ", before adapting" if "adapted" in card else ""
    yield (
        f"Accuracy on each source when it was held out{before}: {each}. Their mean is "
        f"{expected['accuracy']:.0%}, or {expected['balanced_accuracy']:.0%} balanced."
    )
    yield (
        "Expected accuracy on a new domain: not known, and it can be well below all of these. To measure it, "
        "label a few dozen images there with dgjax pick, and run dgjax adapt."
    )
    if not expected["beats_guessing"]:
        yield (
            "On held-out sources, the recipe does not clearly beat always guessing the commonest class, "
            f"which scores {expected['guessing_accuracy']:.0%}. So it abstains on every image. Try "
            "dgjax adapt with labels from that site, more sources, or descriptions of the classes."
        )


def _at_the_site(expected: Card, before: Card | None) -> Iterator[str]:
    sites = expected.get("sites", {})
    where = f"over {listed(sites, 20)} together" if sites else "at this site"
    yield f"Expected accuracy {where}: {_before_and_after(expected, before)}"
    for name, own in sites.items():
        if own["site_images"]:
            yield f"At {name}: {_before_and_after(own, before and before['sites'][name])}"
        else:
            yield f"At {name}: not known, since none of its images is labelled."
    yield "These are 95% intervals. They hold if the labelled images are typical."
    if "by_file" in expected:
        yield (
            "Some pictures have copies. Counting every file, as predict does: "
            f"{_score(expected['by_file'])}. Counting each picture once: {_score(expected['by_picture'])}."
        )
    if expected.get("skipped"):
        yield (
            f"The table skips {count(expected['skipped'], 'picked image')} before its last label. Each may "
            "be right or wrong, so the intervals allow for both. Label them to narrow the intervals."
        )
    if "operating_point" in expected:
        yield from _operating_point(expected["operating_point"])
    if not expected["beats_guessing"]:
        yield (
            "That does not clearly beat always guessing the commonest class, which scores "
            f"{expected['guessing_accuracy']:.0%}."
        )


def _before_and_after(expected: Card, before: Card | None) -> str:
    """With skipped images, the accuracy on the labelled ones would flatter, so only the interval is given."""
    effective = round(expected["effective_images"])
    images = count(expected["site_images"], "labelled image")
    if effective < expected["site_images"]:
        images += f", which count as {effective:,} since some share a patient or a picture"
    if expected.get("skipped"):
        original = f" The original model: {_range(before)}." if before else ""
        return f"{_range(expected)}, from {images}.{original}"
    original = f" The original model: {_score(before)}." if before else ""
    return f"{_score(expected)}, or {expected['balanced_accuracy']:.0%} balanced, from {images}.{original}"


def _operating_point(point: Card) -> Iterator[str]:
    def scores(own: Card) -> str:
        keys = [key for key in ("recall", "precision", "specificity") if key in own]
        return ", ".join(f"{key} {own[key]['value']:.0%} ({_range(own[key])})" for key in keys)

    name = point["class"]
    yield (
        f"With the threshold that finds {100 * point['asked']:g}% of {name}: {scores(point)}. "
        f"Without it: {scores(point['without'])}."
    )
    if point["offset"]:
        yield (
            f"The threshold multiplies the odds of {name} by {math.exp(point['offset']):.3g} in the model's "
            "probabilities. predict also gives the calibrated probability, which is without that factor."
        )


def _range(score: Card) -> str:
    return f"{score['low']:.0%} to {score['high']:.0%}"


def _score(score: Card) -> str:
    """The cards of stored models may have no interval for a source."""
    details = [_range(score)] if "low" in score else []
    if "images" in score:
        details.append(count(score["images"], "image"))
    return f"{score['accuracy']:.0%} ({', '.join(details)})"


def _words(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _scores(card: Card, key: str, role: str) -> Iterator[Sequence[str]]:
    for name, score in (card.get(key) or {}).items():
        yield name, role, f"{score['images']:,}", f"{100 * score['accuracy']:.1f}%"
