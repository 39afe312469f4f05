"""Numbers and lists as they read in a message."""

from collections.abc import Iterable


def listed(items: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """The first few of many items."""
    items = list(items)
    more = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *more])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")
