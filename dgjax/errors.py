"""The one exception family: a problem that the user can fix, with a message that says how."""

import difflib
from collections.abc import Collection, Iterable

# What other libraries call some settings. By spelling alone, learning_rate is closest to head_rate.
ELSEWHERE = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "epochs": "steps",
    "iterations": "steps",
    "checkpoint_freq": "eval_every",
    "dtype": "precision",
    "pretrained": "weights",
    "arch": "backbone",
    "model": "backbone",
}


class DgjaxError(Exception):
    """Base of every expected failure. The command line prints the message alone and exits 2."""


class ConfigError(DgjaxError):
    """A setting is unknown, out of range, or cannot work with this data."""


class DataError(DgjaxError):
    """Images, lists or folders are missing, unreadable or ambiguous."""


class WeightsError(DgjaxError):
    """Pretrained weights cannot be reached or do not fit the backbone."""


class StorageError(DgjaxError):
    """A model, run folder or result cannot be read or written."""


class TrainingError(DgjaxError):
    """Training cannot go on, as when the loss is not finite."""


def closest(name: object, choices: Iterable[str]) -> str | None:
    """What someone who typed `name` is likely to have meant."""
    own = {each: each for each in choices}
    meant = {theirs: ours for theirs, ours in ELSEWHERE.items() if ours in own} | own
    matches = difflib.get_close_matches(str(name).lower(), meant, n=1)
    return meant[matches[0]] if matches else None


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """The message for a name that is not among `choices`, with the closest one if there is any."""
    choices = list(choices)
    close = closest(name, choices)
    hint = f" Did you mean {close!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}."


def refuse_unknown(kind: str, given: Iterable[str], choices: Collection[str]) -> None:
    for name in given:
        if name not in choices:
            raise ConfigError(unknown(kind, name, choices))
