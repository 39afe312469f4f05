"""`dgjax data PATH`: what is in a data set or a folder of unlabelled images, and what is wrong with it."""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dgjax.cli import options
from dgjax.runtime.console import printable, table

if TYPE_CHECKING:
    from dgjax.data.images import Images
    from dgjax.data.listing import Problem

_SHOWN = 20  # problems of each kind; --json has them all
_NO_LABELS = "Training needs class folders or a table. At a new site, `dgjax pick` chooses images to label."
_KINDS = {
    "unusable": "Unusable (training stops at these, unless --config.data.skip_unreadable is set)",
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
    parser.add_argument("--sheet", metavar="FILE", help="draw a contact sheet as .png, .jpg or .pdf")
    parser.add_argument("--overwrite", action="store_true", help="let --sheet replace another kind of file")
    parser.add_argument(
        "--groups-per-domain", action="store_true", help="patient 1 of one domain is not that of another"
    )
    parser.add_argument(
        "--prepare", metavar="DIR", help="write the images as ArrayRecord, to a new folder or gs://"
    )
    parser.add_argument(
        "--skip-unreadable", action="store_true", help="let --prepare leave out unusable files"
    )
    options.add_tables(parser)


def run(args: argparse.Namespace) -> tuple[Any, str]:
    from dgjax.data import prepare, sheet
    from dgjax.data.checking import blanks, checks
    from dgjax.data.checking.classes import unify
    from dgjax.data.checking.opening import open_catalog
    from dgjax.data.readers.columns import TableOptions
    from dgjax.runtime import outputs
    from dgjax.runtime.words import count

    if args.sheet:  # before the wait
        sheet.format_for(args.sheet)
        inputs = [path for path in (args.path, args.root, args.lists) if path]
        outputs.check_output(
            args.sheet, "contact sheet", is_own=sheet.is_sheet, inputs=inputs, overwrite=args.overwrite
        )
    found, benchmark = open_catalog(
        args.path,
        root=args.root,
        lists=args.lists,
        table=TableOptions(**options.table_options(args)),
        pixel_range=args.pixel_range,
        groups_per_domain=args.groups_per_domain,
        unlabelled=not args.prepare,
    )
    if args.sheet:
        _require_not_among(args.sheet, list(found.domains.values()))
    fitted = None if args.pixel_range else blanks.fitting_range(found, list(found.domains.values()))
    shown = found.with_range(fitted) if fitted else found
    domains = unify(shown, list(shown.domains.values()))
    problems = checks.all_problems(shown, benchmark)
    classes = [name for name in domains[0].classes if name]
    result = {
        "name": found.name,
        "layout": found.layout,
        "domains": {images.name: len(images) for images in domains},
        "classes": classes,
        "counts": {images.name: dict(zip(classes, _per_class(images), strict=False)) for images in domains},
        "labelled_domains": found.labelled_domains,
        "groups": len(found.patients) or None,
        "pixel_range": domains[0].pixel_range,
        "fingerprint": found.fingerprint,
        "problems": [{"path": p.path, "reason": p.reason, "kind": p.kind} for p in problems],
    }
    among = count(len(domains), "domain") if found.labelled_domains else "no domain labels"
    sizes = [
        count(sum(map(len, domains)), "image"),
        *([count(len(classes), "class"), among] if classes else []),
    ]
    if found.patients:
        sizes.append(count(len(found.patients), "group"))
    heading = f"{found.name}: {', '.join(sizes)}\nLayout: {found.layout}"
    if fitted:
        heading += f"\nPixel range: {fitted} suits these images. Training takes it from the sources alone."
    sections = [heading, _counts(domains) if classes else _NO_LABELS, *_problems(problems)]
    if args.sheet or args.prepare:
        checks.require_images(found)
    if args.sheet:
        sheet.save(sheet.draw_sheet(domains) if classes else sheet.draw_sample(domains[0]), args.sheet)
        result["sheet"] = args.sheet
        sections.append(f"Drew {args.sheet}")
    if args.prepare:
        checks.require_usable(found, (), args.skip_unreadable, "--skip-unreadable")
        prepare.prepare(found, args.prepare)
        result["prepared"] = args.prepare
        sections.append(f"Prepared {args.prepare}. Give it as data.root.")
    return result, printable("\n\n".join(sections), keep="\n")


def _require_not_among(file: str, domains: Sequence["Images"]) -> None:
    """A table may name images outside the folders that were given."""
    from dgjax.runtime import outputs

    if os.path.exists(file):
        paths = (images.path(i) for images in domains for i in range(len(images)))
        outputs.check_output(file, "contact sheet", inputs=paths, overwrite=True)


def _per_class(images: "Images") -> list[int]:
    return [int((images.labels == label).sum()) for label in range(len(images.classes))]


def _counts(domains: Sequence["Images"]) -> str:
    """The longer of the two axes runs down the page."""
    columns = [[images.name, *_per_class(images), len(images)] for images in domains]
    totals = ["total", *map(sum, list(zip(*columns, strict=True))[1:])]
    columns = [["", *domains[0].classes, "total"], *columns, *([totals] if len(domains) > 1 else [])]
    return table(columns if len(domains) > len(domains[0].classes) else list(zip(*columns, strict=True)))


def _problems(problems: Sequence["Problem"]) -> list[str]:
    from dgjax.data.listing import bullets

    groups = {
        title: [problem for problem in problems if problem.kind == kind] for kind, title in _KINDS.items()
    }
    sections = [f"{title}:{bullets(group, _SHOWN)}" for title, group in groups.items() if group]
    cut = ["--json lists every problem."] if any(len(group) > _SHOWN for group in groups.values()) else []
    return sections + cut or ["No problems."]
