"""Writes the tables of docs/results.md and docs/accelerators.md from the records in benchmarks/results.

python -m benchmarks.page
"""

import contextlib
import io
import pathlib
import re

from benchmarks.accelerator import tables
from benchmarks.accelerator.__main__ import VERSION
from dgjax.main import main
from dgjax.runtime import storage

ROOT = pathlib.Path(__file__).parent.parent
RECORDS = ROOT / "benchmarks" / "results"


def report() -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["report", str(RECORDS / "pacs"), "--published", "--format=markdown"])
    if status:
        raise SystemExit(status)
    return re.sub("^## ", "### ", printed.getvalue(), flags=re.MULTILINE).rstrip()


def accelerator(folder: pathlib.Path) -> dict[str, str]:
    def markdown(header: list[str], *rows: list[str]) -> str:
        return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))

    record = storage.read_record(folder / "record.json", "accelerator", VERSION)
    return {name: markdown(*rows) for name, rows in tables.of(record, folder).items()}


def rebuilt() -> dict[pathlib.Path, str]:
    results = {"report": report()}
    hardware = accelerator(RECORDS / "h200") | accelerator(RECORDS / "memory")
    pages = {ROOT / "docs" / "results.md": results, ROOT / "docs" / "accelerators.md": hardware}
    return {path: _filled(path.read_text("utf-8"), parts) for path, parts in pages.items()}


def _filled(page: str, parts: dict[str, str]) -> str:
    for name, text in parts.items():
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        page = f"{page.split(start)[0]}{start}\n\n{text}\n\n{end}{page.split(end)[1]}"
    return page


if __name__ == "__main__":
    for path, page in rebuilt().items():
        path.write_text(page, "utf-8")
