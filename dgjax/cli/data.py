"""`dgjax data PATH`: what is in a data set or a folder of unlabelled images, and what is wrong with it."""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dgjax.cli import options
from dgjax.data.problems import WRITE_A_MANIFEST, LayoutError, Problem, bullets
from dgjax.errors import ConfigError
from dgjax.runtime.console import printable, table
from dgjax.runtime.words import count

if TYPE_CHECKING:
    from dgjax.data.checking.catalog import Catalog
    from dgjax.data.images import Images

_SHOWN = 20  # problems of each kind; --json has them all
_NO_LABELS = "Training needs class folders or a table. At a new site, `dgjax pick` chooses images to label."
_KINDS = {
    "unusable": "Unusable (training stops at these, unless --config.data.skip_unreadable is set)",
    "undecided": "To decide (training stops until a class map does)",
    "note": "Worth a look",
    "duplicate": "Duplicates (outside the published benchmarks, a picture and its copies stay on one side)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a folder, archive, CSV, split list, parquet file, TFDS set or benchmark name",
    )
    parser.add_argument(
        "--root", metavar="DIR", help="where a named benchmark is, or the images of a CSV or list"
    )
    parser.add_argument(
        "--pixel-range", metavar="BLACK,WHITE", help="for images of more than 8 bits, or `image`"
    )
    parser.add_argument(
        "--manifest", metavar="FILE.csv", help="write what was understood, as a table to correct"
    )
    parser.add_argument("--sheet", metavar="FILE", help="draw a contact sheet as .png, .jpg or .pdf")
    parser.add_argument("--overwrite", action="store_true", help="let --manifest and --sheet replace a file")
    parser.add_argument(
        "--prepare", metavar="DIR", help="write the images as ArrayRecord, to a new folder or gs://"
    )
    options.add_reading(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.data import benchmarks, prepare, sheet
    from dgjax.data.checking import blanks, checks

    _check_outputs(args, [])  # before the wait
    found = _open(args)
    sets = list(found.domains.values())
    _check_outputs(args, sets)
    fitted = None if args.pixel_range else blanks.fitting_range(found.traits, sets)
    shown = found.with_range(fitted) if fitted else found
    domains = shown.unified(list(shown.domains))
    problems = checks.all_problems(shown, benchmarks.named(args.path))
    result = _result(found, domains, problems)
    heading = _heading(result)
    if fitted:
        heading += f"\nPixel range: {fitted} suits these images. Training takes it from the sources alone."
    sections = [heading, _counts(domains) if result["classes"] else _NO_LABELS, *_problems(problems)]
    if args.sheet or args.prepare:
        checks.require_images(found)
    if args.manifest:
        prepare.write_manifest(found, args.manifest)
        sections.append(
            f"Wrote {args.manifest}. Correct it where need be, and give it in place of {args.path}."
        )
    if args.sheet:
        sheet.save(
            sheet.draw_sheet(domains) if result["classes"] else sheet.draw_sample(domains[0]), args.sheet
        )
        sections.append(f"Drew {args.sheet}")
    if args.prepare:
        checks.require_usable(found)
        prepare.prepare(found, args.prepare)
        sections.append(f"Prepared {args.prepare}. Give it as data.root.")
    written = {"manifest": args.manifest, "sheet": args.sheet, "prepared": args.prepare}
    return result | {name: path for name, path in written.items() if path}, printable(
        "\n\n".join(sections), keep="\n"
    )


def _open(args: argparse.Namespace) -> "Catalog":
    from dgjax.data.checking import catalog, opening
    from dgjax.data.request import Request

    given = options.reading_options(args) | {"pixel_range": args.pixel_range}
    request = Request.of(given, root=args.root or "", labels="needed" if args.prepare else "optional")
    try:
        manifest = opening.read(args.path, request)
    except LayoutError as error:
        if not args.manifest or args.prepare:
            raise
        request = Request.of(given, root=args.root or "", labels="ignored")
        reason = f"the manifest has no labels: {str(error).replace(WRITE_A_MANIFEST, '').strip()}"
        manifest = opening.read(args.path, request).noting(problems=[Problem(args.path, reason)])
    return catalog.check(manifest, request)


def _check_outputs(args: argparse.Namespace, domains: Sequence["Images"]) -> None:
    """A table may name images outside the folders that were given. A manifest may have been corrected."""
    from dgjax.data import sheet
    from dgjax.runtime import outputs

    inputs = [path for path in (args.path, args.root, args.lists, args.class_map) if path]
    if args.manifest:
        if not args.manifest.lower().endswith(".csv"):
            raise ConfigError(f"The manifest {args.manifest} must end in .csv.")
        outputs.check_output(args.manifest, "manifest", inputs=inputs, overwrite=args.overwrite)
    if args.sheet and os.path.exists(args.sheet):
        inputs += [images.path(i) for images in domains for i in range(len(images))]
    if args.sheet:
        sheet.format_for(args.sheet)
        outputs.check_output(
            args.sheet, "contact sheet", is_own=sheet.is_sheet, inputs=inputs, overwrite=args.overwrite
        )


def _result(found: "Catalog", domains: Sequence["Images"], problems: Sequence[Problem]) -> dict[str, Any]:
    classes = [name for name in domains[0].classes if name]
    return {
        "name": found.name,
        "layout": found.layout,
        "domains": {images.name: len(images) for images in domains},
        "classes": classes,
        "counts": {images.name: dict(zip(classes, _per_class(images), strict=False)) for images in domains},
        "labelled_domains": found.labelled_domains,
        "groups": len(found.group_names) or None,
        "pixel_range": domains[0].pixel_range,
        "fingerprint": found.fingerprint,
        "problems": [{"path": p.path, "reason": p.reason, "kind": p.kind} for p in problems],
    }


def _heading(result: dict[str, Any]) -> str:
    sizes = [count(sum(result["domains"].values()), "image")]
    if result["classes"]:
        sizes.append(count(len(result["classes"]), "class"))
        sizes.append(
            count(len(result["domains"]), "domain") if result["labelled_domains"] else "no domain labels"
        )
    if result["groups"]:
        sizes.append(count(result["groups"], "group"))
    return f"{result['name']}: {', '.join(sizes)}\nLayout: {result['layout']}"


def _per_class(images: "Images") -> list[int]:
    return [int((images.labels == label).sum()) for label in range(len(images.classes))]


def _counts(domains: Sequence["Images"]) -> str:
    """The longer of the two axes runs down the page."""
    columns = [[images.name, *_per_class(images), len(images)] for images in domains]
    totals = ["total", *map(sum, list(zip(*columns, strict=True))[1:])]
    columns = [["", *domains[0].classes, "total"], *columns, *([totals] if len(domains) > 1 else [])]
    return table(columns if len(domains) > len(domains[0].classes) else list(zip(*columns, strict=True)))


def _problems(problems: Sequence[Problem]) -> list[str]:
    groups = {
        title: [problem for problem in problems if problem.kind == kind] for kind, title in _KINDS.items()
    }
    sections = [f"{title}:{bullets(group, _SHOWN)}" for title, group in groups.items() if group]
    cut = ["--json lists every problem."] if any(len(group) > _SHOWN for group in groups.values()) else []
    return sections + cut or ["No problems."]
