"""Groups that the names of files and folders state, for the images that no table has given one."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgjax.data.manifest import Manifest, first_filled, is_filled, mapped, strings
from dgjax.data.names import class_key, clean, is_filler, part_of
from dgjax.data.request import NONE, Request
from dgjax.errors import DataError
from dgjax.runtime.words import count


class Rule(NamedTuple):
    what: str
    pattern: str  # for RE2, on a path without its extension
    # The columns by which its ids may start again, as when each class has a clip 1. A patient's never do.
    restarts_by: tuple[str, ...] = ()


def _word_and_number(words: str) -> str:
    return rf"(?:^|[^a-z0-9])(?P<id>(?:{words})(?:[-_ ]?(?:id|no|nr))?(?:[-_ ][a-z]{{0,2}})?\d+)"


def _before(suffix: str) -> str:
    """The rest of the file's name or, if that is all of it, the folder."""
    return rf"(?:^|/)(?P<id>[^/]*?[^-_ ./])(?:[-_ .]+|/|/(?:frames|tiles|patches|images)/){suffix}[^/]*$"


_PATIENT = "patient|subject|subj|sub|participant|person|pat|pt|pid|case"
_FRAME = r"(?:frame|frm|mp4|avi|mov|mkv)(?:[-_ ]|#t=)?\d"
_TILE = r"(?:(?:tile|patch)[-_ ]?[xr]?\d|\[?(?:x|r|row)[-_=]?\d+[-_, ]*(?:y|c|col)[-_=]?\d)"
_EDIT = r"(?:aug(?:mented)?|[hv]?flip(?:ped|lr|tb|_?[hv])?|mirror(?:ed)?|rot(?:ated?)?|crop(?:ped)?|\d+deg)"
_ORIGINAL = r"(?P<id>[^/]*?\d[^/]*?)"
_VERSIONS = "versions of one photo"
_PHOTOS = ("domain", "label")
_CLIPS = ("domain", "label", "split")
RULES = (  # the coarsest first
    Rule("images of one patient", _word_and_number(_PATIENT)),
    Rule("images of one patient", r"(?:^|/)(?P<id>tcga-\w\w-\w{4}|p\d{1,5})[-_/]"),
    Rule("eyes of one patient", r"(?:^|/)(?P<id>\d+)_(?:left|right)$"),
    Rule("slices of one scan", _before(r"slice[-_ ]?\d"), _CLIPS),
    Rule("images of one slide or lesion", _word_and_number("slide|wsi|lesion")),
    Rule("frames of one clip", _before(_FRAME), _CLIPS),
    Rule("frames of one clip", _word_and_number("video|vid|clip|sequence|seq|burst"), _CLIPS),
    Rule("frames of one clip", r"(?:^|/)(?P<id>[^/]*\d)_f\d{3,}$", _CLIPS),
    Rule("tiles of one image", _before(_TILE)),
    Rule(_VERSIONS, r"(?:^|/)(?P<id>[^/]+?)(?:_(?:jpe?g|png))?\.rf\.[0-9a-f]+[^/]*$", _PHOTOS),  # Roboflow
    Rule(_VERSIONS, r"_original_(?P<id>[^/]+)\.\w+_[-0-9a-f]{32,36}$", _PHOTOS),  # Augmentor
    Rule(_VERSIONS, rf"(?:^|/){_ORIGINAL}(?:[-_ ]+(?:{_EDIT}|copy|orig|original|v\d)[-_ ]?\d*)+$", _PHOTOS),
    Rule(_VERSIONS, rf"(?:^|/){_EDIT}\d*[-_](?:\d+[-_])?{_ORIGINAL}$", _PHOTOS),
)


def found(manifest: Manifest, request: Request) -> Manifest:
    if request.group_pattern not in ("", NONE):
        manifest = _by_pattern(manifest, request.group_pattern)
    blanks = int(np.sum(~manifest.has("group") & manifest.has("label")))
    if blanks and manifest.has("group").any() and not manifest.has_final_groups:
        manifest = manifest.warning(manifest.name, f"no group is given for {count(blanks, 'image')}")
    is_settled = request.group_pattern or manifest.has_final_groups or manifest.benchmark
    if not is_settled and not manifest.has("group").all():
        paths = _telling_parts(manifest)
        known = [*request.classes, *manifest.distinct("label"), *manifest.distinct("domain")]
        for rule in RULES:
            manifest = _by_rule(manifest, paths, rule, known)
    typed = manifest.distinct("group")
    spelling = {class_key(name): name for name in reversed(typed)}  # `P01` is `p01`
    return manifest.renaming("group", {name: spelling[class_key(name)] for name in typed})


def _by_pattern(manifest: Manifest, pattern: str) -> Manifest:
    """What the pattern captures in the file's name, or else in its path."""
    search = re.compile(pattern).search
    names = []
    for path in strings(manifest["path"]):
        match = search(os.path.basename(path)) or search(path.removeprefix(f"{manifest.store.root}/"))
        names.append(clean("_".join(filter(None, match.groups())) or match[0]) if match else "")
    if not any(names):
        example = manifest.store.shown(strings(manifest["path"][:1])[0])
        raise DataError(
            f"The group pattern {pattern} matches no image's name or path, such as {example}. Correct it."
        )
    return manifest.replace(group=names).noting(f"Groups are taken from the names, by the pattern {pattern}")


def _telling_parts(manifest: Manifest) -> pa.Array:
    """Each path without its extension, and without the folders that all share."""
    ends = list(pc.min_max(manifest["path"]).as_py().values())
    shared = os.path.commonprefix(ends).rfind("/") + 1  # noqa: RUF071
    paths = pc.utf8_slice_codeunits(manifest["path"], shared)
    return pc.replace_substring_regex(paths, r"\.[A-Za-z][A-Za-z0-9]{2,3}$", "")


def _by_rule(manifest: Manifest, paths: pa.Array, rule: Rule, known: Sequence[str]) -> Manifest:
    ids = pc.struct_field(pc.extract_regex(paths, f"(?i){rule.pattern}"), "id").fill_null("")
    if not is_filled(ids).any():
        return manifest
    names = pc.replace_substring_regex(paths, "(?s)^.*/", "")
    if rule.what == _VERSIONS:  # the original has no suffix
        ids = first_filled(ids, pc.if_else(pc.is_in(names, ids), names, ""))
    ids = _without_class_names(ids, known)
    taken = is_filled(ids) & ~manifest.has("group")
    rows = manifest.replace(group=ids, path=names).where(taken)
    for role in reversed([role for role in rule.restarts_by if _restarts(rows, role)]):
        rows = rows.replace(group=[f"{scope}/{name}" for scope, name in rows.rows(role, "group")])
    # A camera's running number gives each image an id of its own, or one id to a whole domain.
    joins_files = _combinations(rows, "group") < _combinations(rows, "group", "path")
    divides_a_domain = _combinations(rows, "domain") < _combinations(rows, "domain", "group")
    if not (joins_files and divides_a_domain):
        return manifest
    groups = pc.replace_with_mask(manifest["group"], pa.array(taken), rows["group"])
    return manifest.replace(group=groups).noting(
        f"Groups are taken from the names, as {rule.what}: {count(len(rows), 'image')} in "
        f"{count(_combinations(rows, 'group'), 'group')}, such as {rows['group'][0]} for {rows['path'][0]}. "
        f"If that is wrong, pass --group-pattern=none or another pattern"
    )


def _without_class_names(ids: pa.Array, names: Sequence[str]) -> pa.Array:
    """In `cat_frame_7`, `cat` is no clip if it is a class or a domain."""
    keys = set(map(class_key, names))
    known = {word for key in keys for word in (key, *key.split()) if not word.isdecimal()}

    def telling(name: str) -> str:
        words = [] if class_key(name) in known else class_key(name).split()
        return "" if all(word in known or is_filler(word) or part_of(word) for word in words) else clean(name)

    return mapped(ids, telling)


def _combinations(rows: Manifest, *columns: str) -> int:
    return len(rows.table.group_by(columns).aggregate([]))


def _restarts(rows: Manifest, role: str) -> bool:
    """Whether two classes, say, have files of the same names. One clip cannot have a frame twice."""
    rows = rows.replace(path=pc.replace_substring_regex(rows["path"], r"\.rf\..*", "")).where(rows.has(role))
    rows = rows.replace(table=rows.table.group_by(["group", "path", role]).aggregate([]))
    repeats = len(rows) - _combinations(rows, "group", "path")
    return repeats > 0 and 2 * repeats > np.bincount(rows.numbered(role)[1]).min()
