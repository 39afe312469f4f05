"""The one exception family: a problem that the user can fix, with a message that says how."""

import difflib
from collections.abc import Iterable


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


def unknown(kind: str, name: object, choices: Iterable[str]) -> str:
    """The message for a name that is not among `choices`, with the closest one if there is any."""
    choices = list(choices)
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}."
