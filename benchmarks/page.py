"""Writes the tables of docs/results.md from the records in benchmarks/results.

python -m benchmarks.page
"""

import contextlib
import io
import pathlib
import re

from benchmarks.masks import table
from dgjax.main import main

ROOT = pathlib.Path(__file__).parent.parent
PAGE, RECORDS = ROOT / "docs" / "results.md", ROOT / "benchmarks" / "results" / "pacs"


def report() -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["report", str(RECORDS), "--published", "--format=markdown"])
    if status:
        raise SystemExit(status)
    return re.sub("^## ", "### ", printed.getvalue(), flags=re.MULTILINE).rstrip()


def rebuilt() -> str:
    page = PAGE.read_text("utf-8")
    for name, tables in {"report": report(), "masks": table.markdown()}.items():
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        page = f"{page.split(start)[0]}{start}\n\n{tables}\n\n{end}{page.split(end)[1]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(rebuilt(), "utf-8")
