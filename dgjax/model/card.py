"""A model's card as Markdown, for people. Programs read `card.json`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dgjax.runtime.words import listed, markdown_table, markdown_text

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
    "Command": "command",
}


def markdown(card: Card) -> str:
    return "\n\n".join(_blocks(card)) + "\n"


def _blocks(card: Card) -> Iterator[str]:
    yield f"# Image classifier: {markdown_text(str(card.get('algorithm', 'made with dgjax')))}"
    shown = FACTS | (STEPS if card.get("steps") else {})
    if facts := [
        [title, _words(card[key])] for title, key in shown.items() if card.get(key) not in (None, [])
    ]:
        yield markdown_table([["Fact", "Value"], *facts])
    yield "## Accuracy"
    yield from map(markdown_text, outlook(card))
    if scores := [
        *_scores(card, "validation", "a source's validation images"),
        *_scores(card, "targets", "unseen"),
    ]:
        yield markdown_table([["Domain", "Role", "Images", "Accuracy"], *scores])
    if not card.get("targets") and "expected" not in card:
        yield "It was scored on no unseen domain, so this card does not say how it does on one."
    if card.get("unknown_sources"):
        yield "Its sources are unknown, so it may have been trained on any image that it is scored on."
    if card.get("uses_target"):
        what = "This model uses" if "adapted" in card else "These scores use"
        yield f"{what} the target: {markdown_text(card['uses_target'])}."
    for title, key in DETAILS.items():
        if value := card.get(key):
            text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
            yield f"## {title}\n\n" + "\n".join(f"    {line}" for line in text.splitlines())


def outlook(card: Card) -> Iterator[str]:
    """Sentences on a new domain, from a card or a result of the recipe."""
    if "expected" not in card:
        return
    if (expected := card["expected"]) is None:
        yield (
            "With one source, the recipe cannot estimate its accuracy on a new domain, calibrate for one, or "
            "abstain. Add images from a second site, camera or period, as another domain."
        )
        return
    each = listed(f"{name} {own['accuracy']:.0%}" for name, own in expected["held_out"].items())
    before = ", before adapting" if "adapted" in card else ""
    yield (
        f"Expected accuracy on a new domain{before}: {expected['accuracy']:.0%}, in a range of "
        f"{expected['low']:.0%} to {expected['high']:.0%}, or {expected['balanced_accuracy']:.0%} balanced. "
        f"Each source was held out in turn ({each}). A new domain like them falls outside that range up to "
        f"2 times in {len(expected['held_out']) + 1}, and one that differs more will do worse."
    )
    if not expected["beats_guessing"]:
        yield (
            "On held-out sources, the recipe does not clearly beat always guessing the commonest class, "
            f"which scores {expected['guessing_accuracy']:.0%}. Do not use it on a new site as it is. Try "
            "dgjax adapt with about five labelled images of each class from that site, more sources, "
            "descriptions of the classes, or fine-tuning with algorithm=erm."
        )


def _words(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _scores(card: Card, key: str, role: str) -> Iterator[Sequence[str]]:
    for name, score in (card.get(key) or {}).items():
        yield name, role, f"{score['images']:,}", f"{100 * score['accuracy']:.1f}%"
