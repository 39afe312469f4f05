"""A ranking, tables and paired comparisons from a work folder, or from a DomainBed sweep folder.

  dgjax report runs
  dgjax report runs --out=report.html
  dgjax report old_domainbed_sweep --selection=leave-one-out --format=latex

Runs of one method that differ in settings are candidates, of which --selection keeps one for each
target and seed. Runs that differ in data, protocol, backbone, weights or image size get separate tables,
and those that were scored on the same images share a ranking.
"""

import argparse
import hashlib
import os
from typing import Any

from dgjax.runtime.console import log

FORMATS = {".txt": "text", ".md": "markdown", ".tex": "latex", ".csv": "csv", ".html": "html"}
# An earlier report is known by its opening, or else by a last line that holds the checksum of the rest.
CSV_HEADER = b"dataset,algorithm,target,mean,stderr,seeds,kind,"
HTML_TITLE = b"<title>dgjax report</title>"
SIGNATURES = {
    "text": "Written by dgjax report ({}).",
    "markdown": "<!-- Written by dgjax report ({}). -->",
    "latex": "% Written by dgjax report ({}).",
}
LARGEST_SIGNED = 2**26  # bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --workdir of training, or a DomainBed sweep")
    parser.add_argument("--format", choices=FORMATS.values(), help="default: by the ending of --out, or text")
    add_selection(parser)
    parser.add_argument("--published", action="store_true", help="add the papers' figures, marked as such")
    parser.add_argument("--out", metavar="FILE", help="write the report to a file instead of printing it")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not a dgjax report")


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
    from dgjax.experiments.report import formats, summary
    from dgjax.runtime import outputs, storage

    if args.out:
        inputs = [args.folder, *args.plugin]
        outputs.check_output(args.out, "report", is_own=is_report, inputs=inputs, overwrite=args.overwrite)
    report = summary.summarise(summary.read_folder(args.folder), args.selection, args.ablation)
    entries = formats.as_json(report) if args.json else None
    ending = os.path.splitext(args.out or "")[1].lower()
    kind = args.format or FORMATS.get(ending, "text")
    text = _render(report, kind, args.published)
    if not args.out:
        return entries, text
    content = f"{text}\n".encode()
    if kind in SIGNATURES:
        content = _signed(content + b"\n", kind)
    storage.write_bytes(args.out, content)
    log.info("Wrote %s", args.out)
    return entries, ""


def is_report(file: Any) -> bool:
    """Whether this verb wrote the file. Text, Markdown and LaTeX that someone has edited are theirs."""
    from dgjax.runtime.outputs import first_bytes

    opening = first_bytes(file)
    if opening.startswith(CSV_HEADER) or (opening.startswith(b"<!DOCTYPE html>") and HTML_TITLE in opening):
        return True
    content = first_bytes(file, LARGEST_SIGNED)
    body = content[: content.rfind(b"\n", 0, -1) + 1]
    return any(content == _signed(body, kind) for kind in SIGNATURES)


def _signed(body: bytes, kind: str) -> bytes:
    checksum = hashlib.sha256(body).hexdigest()[:8]
    return body + f"{SIGNATURES[kind].format(checksum)}\n".encode()


def _render(report: Any, kind: str, published: bool) -> str:
    from dgjax.experiments.report import document, formats, latex

    if kind == "csv":
        return formats.as_csv(report, published)
    if kind == "html":
        from dgjax.experiments.report import page

        return page.html(report, published)
    if kind == "latex":
        return latex.latex(report, published)
    write = formats.text if kind == "text" else formats.markdown
    return write(document.whole(report, published))
