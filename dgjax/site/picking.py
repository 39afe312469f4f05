"""`pick`: which images of a new site to label, so that the same labels can both measure and adapt."""

import hashlib
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from dgjax.data import Images, arrays, sheet
from dgjax.data.images import join
from dgjax.data.manifest import write_csv
from dgjax.errors import ConfigError, DataError
from dgjax.inference import labels_seen
from dgjax.model import Model, linear
from dgjax.model.heads import unit
from dgjax.runtime import outputs, settings, storage
from dgjax.runtime.console import show_logs
from dgjax.site import adapting, heads, inputs

COUNT = 60
COLUMNS = ("number", "path", "label", "suggestion")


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
    **reading: Any,
) -> list[dict[str, Any]]:
    """Chooses images of a site to label: one `{number, path, label, suggestion}` each, with a blank `label`.

    Every distinct picture has the same chance, and the rows are in random order, so any first few are a fair
    sample too. A picture that makes up 1 / `count` of the site's files is always chosen, at the top.

    Args:
        model: The model that will be adapted.
        images: Images of the site, in any form that `predict` takes.
        count: How many to choose.
        out: A CSV file for the rows. Their pictures go beside it, in a PNG file of the same name.
        labelled: Earlier tables of the same folder, whose labelled images are not chosen again.
        seed: Seeds the choice.
        overwrite: Lets `out` replace another file, but never a table from `pick` that has been edited.
        skip_unreadable: Leaves out files that cannot be read, instead of stopping.
        **reading: How to read the images and tables, as in `load_data`.
    """
    show_logs()
    adapting.check(model, "auto")
    if (
        isinstance(count, bool)
        or not isinstance(count, int | np.integer)
        or not 1 <= count <= inputs.MOST_PICKED
    ):
        raise ConfigError(f"count must be a whole number from 1 to {inputs.MOST_PICKED:,}, not {count!r}.")
    if settings.check("seed", seed, int) < 0:
        raise ConfigError(f"seed must be 0 or more, not {seed}.")
    earlier = [pathlib.Path(table) for table in ([labelled] if arrays.is_path(labelled) else labelled)]
    if out is not None:
        given = images if isinstance(images, list | tuple) else [images]
        _check_outputs(os.fspath(out), [*filter(arrays.is_path, given), *earlier], overwrite)

    sites = inputs.read_sites(
        model, images, earlier or None, labelled=bool(earlier), skip_unreadable=skip_unreadable, **reading
    )
    others = join([site.others for site in sites])
    others = others.take(~np.isin(others.pictures, join([site.labelled for site in sites]).pictures))
    others = others.take(~labels_seen.among(model, others))  # a student was taught on those
    _, first, copies = np.unique(others.pictures, return_index=True, return_counts=True)
    if len(first) < count:
        raise DataError(f"The site has {len(first):,} distinct unlabelled images. Give a count up to that.")

    found = others.take(first)
    z = adapting.features(model, found)
    chosen = _choose(z, copies, count, np.random.default_rng(seed))
    suggested = linear.logits(heads.of(model), z[chosen]).argmax(1)
    rows = [
        {"number": number, "path": found.path(i), "label": "", "suggestion": model.spec.classes[k]}
        for number, (i, k) in enumerate(zip(chosen, suggested, strict=True), 1)
    ]
    if out is not None:
        _write(rows, found.take(chosen), os.fspath(out))
    return rows


def _choose(z: np.ndarray, copies: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    is_common = (copies > 1) & (copies * count >= copies.sum())
    common = np.flatnonzero(is_common)
    if len(common) == count:
        return random.permutation(common)
    rest = np.flatnonzero(~is_common)
    return np.concatenate(
        [random.permutation(common), rest[spread_sample(z[rest], count - len(common), random)]]
    )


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
    file = storage.resolve(out)
    if (
        os.path.isfile(out)
        and b"suggestion" in outputs.first_bytes(file).replace(b"\0", b"").lower()
        and not _is_untouched(file)
    ):
        raise DataError(
            f"{out} may have been edited, and is never replaced. Choose another name. To pick more images, "
            "give this table after the site's folder."
        )
    outputs.check_output(out, "table", is_own=_is_untouched, inputs=read, overwrite=overwrite)
    outputs.check_output(sheet_of(out), "sheet", is_own=sheet.is_sheet, inputs=read, overwrite=overwrite)


def _is_untouched(table: epath.Path) -> bool:
    """Whether it is as `pick` wrote it. Its sheet holds its checksum."""
    picture = storage.resolve(sheet_of(str(table)))
    return picture.exists() and _checksum(table.read_bytes()).encode() in outputs.first_bytes(picture)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _write(rows: Sequence[dict[str, Any]], images: Images, out: str) -> None:
    """The sheet shows no suggestion, since whoever sees one tends to agree with it."""
    grid = sheet.draw_grid(images, [f"{row['number']}  {os.path.basename(row['path'])}" for row in rows])
    content = write_csv(out, COLUMNS, (list(row.values()) for row in rows))
    sheet.save(grid, sheet_of(out), _checksum(content))
