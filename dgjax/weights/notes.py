"""What a checkpoint or a config says beside its tensors: the classes' names and the images' size."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dgjax.errors import ConfigError
from dgjax.runtime.console import log
from dgjax.runtime.words import count, listed

_ABOUT_CLASSES = re.compile(r"^(?!.*(domain|col))(.*(class|label|categor|vocab)|names$)", re.IGNORECASE)
_NO_NAME = re.compile(r"(LABEL_)?\d+")
# timm's modules carry a config of their pretraining, whatever size they were fine-tuned at.
_ABOUT_SIZE = re.compile(
    r"(?!.*(pretrained|default)_cfg)(.*\.)?((train|val|eval|test)_)?"
    r"(im|img|image|input|crop)[_-]?(size|sz|shape|resolution)",
    re.IGNORECASE,
)


def image_size(given: int | None, notes: Mapping[str, Any], widths: Collection[int]) -> int | None:
    """The user's size, which must be one that the checkpoint states if it states any, or else that one.

    Some tutorials call a layer's width `input_size`, so there the `widths` do not count.
    """
    stated = {}
    for key, value in notes.items():
        sides = value if isinstance(value, list) else [value]
        is_a_width = key.endswith("input_size") and isinstance(value, int) and value in widths
        if is_a_width or not _ABOUT_SIZE.fullmatch(key):
            continue
        sides = [int(side) for side in sides if str(side).isdecimal() and int(side) > 4][-2:]  # no channels
        if len(set(sides)) > 1:
            raise ConfigError(f"The model's own {key} is {value}, and dgjax takes only square images.")
        if sides:
            stated[key] = sides[0]
    each = listed(f"{key} is {size}" for key, size in stated.items())
    if given is None and len(set(stated.values())) > 1:
        raise ConfigError(
            f"The model states several image sizes: {each}. Give the right one as --image-size."
        )
    if given is not None and stated and given not in stated.values():
        raise ConfigError(
            f"The model's own {each}, not {given}. Leave --image-size out. To run it at another size, edit "
            "spec.json in the imported model."
        )
    return next(iter(stated.values()), None) if given is None else given


def stored_classes(notes: Mapping[str, Any]) -> dict[str, list[str]]:
    """The lists of classes in a checkpoint or config, by their keys, each in the order of the outputs."""
    about = {key: value for key, value in notes.items() if _ABOUT_CLASSES.search(key.rpartition(".")[2])}
    if "id2label" in about:  # transformers predicts by this one, and label2id is often left as it was
        about = {"id2label": about["id2label"]}
    ordered = {key: _in_order(value) for key, value in about.items()}
    return {key: [name.strip() for name in names] for key, names in ordered.items() if names}


def _in_order(value: Any) -> list[str]:
    """From a list of names, or a dict from names to numbers or from numbers to names."""
    if isinstance(value, list):
        return value if all(isinstance(name, str) for name in value) else []
    if not isinstance(value, dict):
        return []
    numbers = [str(i) for i in range(len(value))]
    forwards = {str(key): str(each) for key, each in value.items()}
    backwards = {each: key for key, each in forwards.items()}
    # Where both sides count from 0, as with the folders 0, 1, 10, 2, the side of texts has the names.
    texts_first = all(isinstance(each, str) for each in value.values())
    for by_number in (forwards, backwards) if texts_first else (backwards, forwards):
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    return []


def class_names(given: Sequence[str], stored: Mapping[str, list[str]], outputs: int) -> tuple[str, ...]:
    """The user's names, which must agree with any that were stored, or else those."""
    needed = max(outputs, 2)
    lists = {key: names for key, names in stored.items() if len(names) == needed}
    # A dict gives each class's number, while a list beside it may be in any order.
    numbered = {key: names for key, names in lists.items() if re.search("(2|_to_)(id|ind|class|label)", key)}
    lists = numbered or lists
    if not given and len({tuple(names) for names in lists.values()}) > 1:
        each = "; ".join(f"{key} has {listed(names)}" for key, names in lists.items())
        raise ConfigError(
            f"The model lists its classes in several ways: {each}. Give the right one as --classes."
        )
    names = list(given or next(iter(lists.values()), []))
    if len(names) != needed or not all(names):
        raise _miscounted(outputs, sum(map(bool, names)))
    if given:
        _check_given(names, lists)
    if outputs == 1 and [names[0]] in stored.values():
        raise ConfigError(f"The model's one output stands for {names[0]!r}, so name that class second.")
    repeated = sorted({name for name in names if names.count(name) > 1})
    if repeated:
        log.warning("These names stand for several outputs, and get their numbers: %s", ", ".join(repeated))
    return tuple(f"{name} ({i})" if name in repeated else name for i, name in enumerate(names))


def _miscounted(outputs: int, named: int) -> ConfigError:
    if outputs == 1:
        return ConfigError(
            "The classifier has one output, a logit that decides between two classes. Name both, and second "
            "the one that a high logit stands for: --classes=NEGATIVE,POSITIVE"
        )
    return ConfigError(
        f"The classifier has {outputs} outputs, and {count(named, 'class')} {'is' if named == 1 else 'are'} "
        "named. Name each, in the order of the outputs: --classes=A,B,…"
    )


def _check_given(given: Sequence[str], lists: Mapping[str, list[str]]) -> None:
    for name in given:
        if given.count(name) > 1:
            raise ConfigError(f"{name!r} names two classes. Give each a name of its own.")
    if not lists or any(_agree(given, names) for names in lists.values()):
        return
    key, names = next(iter(lists.items()))
    reordered = sorted(map(_letters, given)) == sorted(map(_letters, names))
    raise ConfigError(
        f"The model's own {key} has {'these classes in another order' if reordered else 'other classes'}: "
        f"{listed(names, 20)}. Leave --classes out. To rename them, edit spec.json in the imported model."
    )


def _agree(given: Sequence[str], stored: Sequence[str]) -> bool:
    """A stored number may be given a name, but not another place."""
    return all(
        _letters(ours) == _letters(theirs) or (_NO_NAME.fullmatch(theirs) and ours not in stored)
        for ours, theirs in zip(given, stored, strict=True)
    )


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())
