"""A model's card as Markdown, for people. Programs read `card.json`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dgjax.runtime.words import markdown_table, markdown_text

Card = Mapping[str, Any]
FACTS = {
    "Classes": "classes",
    "Trained on": "sources",
    "Data set": "dataset",
    "Protocol": "protocol",
    "Started from": "pretrained",
    "Seed": "seed",
    "Steps": "steps",
    "Step kept": "selected_step",
}
DETAILS = {"Settings": "settings", "Versions": "versions", "Hardware": "hardware", "Command": "command"}


def markdown(card: Card) -> str:
    return "\n\n".join(_blocks(card)) + "\n"


def _blocks(card: Card) -> Iterator[str]:
    yield f"# Image classifier: {markdown_text(str(card.get('algorithm', 'made with dgjax')))}"
    if facts := [
        [title, _words(card[key])] for title, key in FACTS.items() if card.get(key) not in (None, [])
    ]:
        yield markdown_table([["Fact", "Value"], *facts])
    yield "## Accuracy"
    if scores := [
        *_scores(card, "validation", "a source's validation images"),
        *_scores(card, "targets", "unseen"),
    ]:
        yield markdown_table([["Domain", "Role", "Images", "Accuracy"], *scores])
    if not card.get("targets"):
        yield "It was scored on no unseen domain, so this card does not say how it does on one."
    if card.get("unknown_sources"):
        yield "Its sources are unknown, so it may have been trained on any image that it is scored on."
    if card.get("uses_target"):
        yield f"These scores use the target: {markdown_text(card['uses_target'])}."
    for title, key in DETAILS.items():
        if value := card.get(key):
            text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
            yield f"## {title}\n\n" + "\n".join(f"    {line}" for line in text.splitlines())


def _words(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _scores(card: Card, key: str, role: str) -> Iterator[Sequence[str]]:
    for name, score in (card.get(key) or {}).items():
        yield name, role, f"{score['images']:,}", f"{100 * score['accuracy']:.1f}%"
