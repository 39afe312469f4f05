"""Numbers and lists as they read in a message, and text that stays text."""

import re
from collections.abc import Iterable, Sequence


def listed(items: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """The first few of many items."""
    items = list(items)
    more = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return separator.join([*items[:limit], *more])


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def one_line(text: str) -> str:
    """Line breaks and a terminal's control codes become spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|#~$]", r"\\\g<0>", one_line(text))
    return escaped.translate({ord("&"): "&amp;", ord("<"): "&lt;", ord(">"): "&gt;"})


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in rows)
    return "\n".join([header, "|:--" + "|--:" * (len(rows[0]) - 1) + "|", *body])
