"""A ranking, tables and paired comparisons from a work folder, or from a DomainBed sweep folder.

  dgjax report runs
  dgjax report runs --out=report.html
  dgjax report old_domainbed_sweep --selection=leave-one-out --format=latex

Runs of one method that differ in settings are candidates, of which --selection keeps one for each
target and seed. Runs that differ in data, protocol, backbone, weights or image size get separate tables,
and those that were scored on the same images share a ranking.
"""

import argparse
import os
from typing import Any

from dgjax.runtime.console import log

FORMATS = {".txt": "text", ".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --workdir of training, or a DomainBed sweep")
    parser.add_argument("--format", choices=FORMATS.values(), help="default: by the ending of --out, or text")
    add_selection(parser)
    parser.add_argument("--published", action="store_true", help="add the papers' figures, marked as such")
    parser.add_argument("--out", metavar="FILE", help="write the report to a file instead of printing it")


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--selection",
        choices=("source", "leave-one-out", "oracle"),
        default="source",
        help="how settings are chosen: by source validation (the default), by leave-one-domain-out "
        "cross-validation, or by an oracle that uses the target's labels",
    )
    parser.add_argument("--ablation", action="store_true", help="give each setting a row, and choose none")


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.experiments.report import summary
    from dgjax.runtime import storage

    tables = summary.summarise(summary.read_folder(args.folder), args.selection, args.ablation)
    ending = os.path.splitext(args.out or "")[1].lower()
    text = _render(tables, args.format or FORMATS.get(ending, "text"), args.published)
    if args.out:
        storage.write_bytes(args.out, f"{text}\n".encode())
        log.info("Wrote %s", args.out)
    return summary.as_json(tables), "" if args.out else text


def _render(tables: Any, kind: str, published: bool) -> str:
    from dgjax.experiments.report import document, formats

    if kind == "csv":
        return formats.as_csv(tables, published)
    if kind == "html":
        from dgjax.experiments.report import page

        return page.html(tables, document.sections(tables, published))
    write = {"text": formats.text, "markdown": formats.markdown, "latex": formats.latex}[kind]
    return write(document.whole(tables, published))
