"""Writes the tables of docs/results.md from the records in benchmarks/results/pacs.

python -m benchmarks.page
"""

import contextlib
import io
import pathlib
import re

from dgjax.main import main

ROOT = pathlib.Path(__file__).parent.parent
PAGE, RECORDS = ROOT / "docs" / "results.md", ROOT / "benchmarks" / "results" / "pacs"
START, END = "<!-- report -->", "<!-- end of report -->"


def rebuilt() -> str:
    with contextlib.redirect_stdout(io.StringIO()) as report:
        status = main(["report", str(RECORDS), "--published", "--format=markdown"])
    if status:
        raise SystemExit(status)
    before, rest = PAGE.read_text("utf-8").split(START)
    tables = re.sub("^## ", "### ", report.getvalue(), flags=re.MULTILINE)
    return f"{before}{START}\n\n{tables}\n{END}{rest.split(END)[1]}"


if __name__ == "__main__":
    PAGE.write_text(rebuilt(), "utf-8")
