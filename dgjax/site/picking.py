"""`pick`: which images of a new site to label, so that the same labels can both measure and adapt."""

import csv
import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from dgjax.data import Images, arrays, sheet
from dgjax.data.images import with_range
from dgjax.errors import ConfigError, DataError
from dgjax.model import Model, linear
from dgjax.model.heads import unit
from dgjax.runtime import outputs, settings, storage
from dgjax.runtime.console import csv_safe, show_logs
from dgjax.runtime.words import listed
from dgjax.site import adapting, heads, inputs

COUNT = 60
MOST = 1000


def pick(
    model: Model,
    images: Any,
    count: int = COUNT,
    *,
    out: storage.PathLike | None = None,
    labelled: Any = (),
    seed: int = 0,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    **tables: Any,
) -> list[dict[str, Any]]:
    """Chooses images of a site to label: one `{number, path, label, suggestion}` each, with a blank `label`.

    Every image has the same chance, and the rows are in random order, so any first few are a fair sample too.

    Args:
        model: The model that will be adapted.
        images: Images of the site, in any form that `predict` takes.
        count: How many to choose.
        out: A CSV file for the rows. Their pictures go beside it, in a PNG file of the same name.
        labelled: Earlier tables of the same folder, whose labelled images are not chosen again.
        seed: Seeds the choice.
        overwrite: Lets `out` replace another file, but never a table that holds labels from `pick`.
        skip_unreadable: Leaves out files that cannot be read, instead of stopping.
        **tables: The options for tables, as in `load_data`.
    """
    show_logs()
    adapting.check(model, "auto")
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or not 1 <= count <= MOST:
        raise ConfigError(f"count must be a whole number from 1 to {MOST:,}, not {count!r}.")
    if settings.check("seed", seed, int) < 0:
        raise ConfigError(f"seed must be 0 or more, not {seed}.")
    earlier = inputs.table_paths(labelled)
    if any(tables.values()) and not earlier:
        unused = listed(name for name, value in tables.items() if value)
        raise ConfigError(f"There is no earlier table to read, so {unused} would do nothing.")
    if out is not None:
        given = images if isinstance(images, list | tuple) else [images]
        _check_outputs(os.fspath(out), [*filter(arrays.is_path, given), *earlier], overwrite)

    if earlier:
        found = inputs.from_tables(model, images, earlier, skip_unreadable, **tables).others
    else:
        found = inputs.unlabelled(model, images, skip_unreadable)
    found = with_range(found, model.spec.pixel_range)
    found = found.take(np.unique(found.digests, return_index=True)[1])
    if len(found) < count:
        raise DataError(
            f"The site has {len(found):,} unlabelled images that differ. Give a count up to that."
        )

    z = adapting.features(model, found)
    chosen = spread_sample(z, count, np.random.default_rng(seed))
    suggested = linear.logits(heads.of(model), z[chosen]).argmax(1)
    rows = [
        {"number": number, "path": found.path(i), "label": "", "suggestion": model.spec.classes[k]}
        for number, (i, k) in enumerate(zip(chosen, suggested, strict=True), 1)
    ]
    if out is not None:
        _write(rows, found.take(chosen), os.fspath(out))
    return rows


def spread_sample(z: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """A systematic sample along the leaves of Ward's clustering: each cluster gets its share of the rows."""
    from scipy.cluster import hierarchy

    order = hierarchy.leaves_list(hierarchy.ward(unit(z))) if len(z) > 1 else np.arange(len(z))
    places = (random.integers(len(z)) + np.arange(count) * len(z)) // count
    return random.permutation(order[places])


def sheet_of(out: str) -> str:
    return f"{os.path.splitext(out)[0]}.png"


def _check_outputs(out: str, read: Sequence[storage.PathLike], overwrite: bool) -> None:
    if not out.lower().endswith(".csv"):
        raise ConfigError(f"The table {out} must end in .csv.")
    is_picked = os.path.isfile(out) and inputs.is_from_pick(out)
    if is_picked and not _is_untouched(storage.resolve(out)):
        raise DataError(
            f"{out} has been edited, and is never replaced. Choose another name. To pick more images, "
            "give this table after the site's folder."
        )
    outputs.check_output(out, "table", is_own=_is_untouched, inputs=read, overwrite=overwrite)
    outputs.check_output(sheet_of(out), "sheet", is_own=sheet.is_sheet, inputs=read, overwrite=overwrite)


def _is_untouched(file: epath.Path) -> bool:
    """Whether it is a table from `pick` with no label in it."""
    text = file.read_bytes().decode("utf-8-sig", "replace")
    if not text.startswith(",".join(inputs.PICK_COLUMNS) + "\n"):
        return False
    rows = csv.DictReader(io.StringIO(text))
    return not any(row["label"] or None in row for row in rows)


def _write(rows: Sequence[dict[str, Any]], images: Images, out: str) -> None:
    """The sheet shows no suggestion, since whoever sees one tends to agree with it."""
    captions = [f"{row['number']}  {os.path.basename(row['path'])}" for row in rows]
    sheet.save(sheet.draw_grid(images, captions), sheet_of(out))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(inputs.PICK_COLUMNS)
    for row in rows:
        path = row["path"] if csv_safe(row["path"]) == row["path"] else os.path.join(os.curdir, row["path"])
        writer.writerow([row["number"], path, "", csv_safe(row["suggestion"])])
    encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"  # without the mark, Excel guesses
    storage.write_bytes(out, text.getvalue().encode(encoding, "backslashreplace"))
