"""Groups that the names of files and folders state, for the images that no table has given one."""

import os
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dgjax.data.manifest import Manifest, first_filled, is_filled, mapped, strings, texts
from dgjax.data.names import class_key, clean, is_filler, part_of
from dgjax.data.problems import Problem
from dgjax.data.request import NONE, Request, option
from dgjax.errors import DataError
from dgjax.runtime.words import count, listed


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


_EDIT = (
    r"(?:aug(?:mented)?|[hv]?flip(?:ped|lr|tb|_?[hv])?|mirror(?:ed)?|rot(?:ated?)?|crop(?:ped)?|copy|\d+deg)"
)
_ORIGINAL = r"(?P<id>[^/]*?\d[^/]*?)"
_VERSIONS = "versions of one photo"
_CLIPS = ("domain", "label", "split")
RULES = (  # the coarsest first
    Rule(
        "images of one patient", _word_and_number("patient|subject|subj|sub|participant|person|pat|pt|case")
    ),
    Rule("images of one patient", r"(?:^|/)(?P<id>tcga-\w\w-\w{4}|p\d{1,5})[-_/]"),
    Rule("images of one slide or lesion", _word_and_number("slide|wsi|lesion")),
    Rule("frames of one clip", _before(r"(?:(?:frame|frm|mp4|avi|mov|mkv)[-_ ]?\d|f\d{3})"), _CLIPS),
    Rule("frames of one clip", _word_and_number("video|vid|clip|sequence|seq|burst"), _CLIPS),
    Rule(
        "tiles of one image",
        _before(r"(?:(?:tile|patch)[-_ ]?[xr]?\d|\[?(?:x|r|row)[-_=]?\d+[-_, ]*(?:y|c|col)[-_=]?\d)"),
    ),
    Rule(_VERSIONS, r"(?:^|/)(?P<id>[^/]+?)(?:_(?:jpe?g|png))?\.rf\.[0-9a-f]+[^/]*$", _CLIPS[:2]),
    Rule(_VERSIONS, rf"(?:^|/){_ORIGINAL}(?:[-_ ]+(?:{_EDIT}|orig(?:inal)?|v\d)[-_ (]*\d*\)?)+$", _CLIPS[:2]),
    Rule(_VERSIONS, rf"(?:^|/){_EDIT}\d*[-_](?:\d+[-_])?{_ORIGINAL}$", _CLIPS[:2]),
)


def found(manifest: Manifest, request: Request) -> Manifest:
    if request.group_pattern not in ("", NONE):
        manifest = _by_pattern(manifest, request.group_pattern)
    manifest = _counting_blanks(manifest)
    is_wanted = not (request.group_pattern or manifest.has_final_groups or manifest.benchmark)
    if is_wanted and not manifest.has("group").all():
        paths = _telling_parts(manifest)
        for rule in RULES:
            manifest = _by_rule(manifest, paths, rule)
    spelling = {class_key(name): name for name in reversed(manifest.distinct("group"))}  # `P01` is `p01`
    return manifest.renaming("group", lambda name: spelling.get(class_key(name), ""))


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


def _counting_blanks(manifest: Manifest) -> Manifest:
    blank = manifest.where(~manifest.has("group") & manifest.has("label"))
    if not len(blank) or not manifest.has("group").any() or manifest.has_final_groups:
        return manifest
    examples = listed(map(os.path.basename, strings(blank["path"][:3])))
    return manifest.noting(
        problems=[
            Problem(manifest.name, f"no group is given for {count(len(blank), 'image')}, such as {examples}")
        ]
    )


def _telling_parts(manifest: Manifest) -> pa.Array:
    """Each path without its extension, and without the folders that all share."""
    ends = strings(texts([each.as_py() for each in pc.min_max(manifest["path"]).values()]))
    shared = os.path.commonprefix(ends).rfind("/") + 1  # noqa: RUF071
    paths = pc.utf8_slice_codeunits(manifest["path"], shared)
    return pc.replace_substring_regex(paths, r"\.[A-Za-z][A-Za-z0-9]{2,3}$", "")


def _by_rule(manifest: Manifest, paths: pa.Array, rule: Rule) -> Manifest:
    ids = pc.struct_field(pc.extract_regex(paths, f"(?i){rule.pattern}"), "id").fill_null("")
    if not is_filled(ids).any():
        return manifest
    names = pc.replace_substring_regex(paths, "(?s)^.*/", "")
    if rule.what == _VERSIONS:  # the original has no suffix
        ids = first_filled(ids, pc.if_else(pc.is_in(names, ids), names, ""))
    known = [
        class_key(name)
        for role in ("domain", "label")
        for name in manifest.distinct(role)
        if not name.isdecimal()
    ]
    words = {*known, *(word for name in known for word in name.split() if not word.isdecimal())}
    ids = mapped(ids, lambda name: "" if _says_nothing(name, words) else clean(name))
    taken = is_filled(ids) & ~manifest.has("group")
    rows = manifest.replace(group=ids, path=names).where(taken)
    scopes = [role for role in rule.restarts_by if _restarts(rows, role)]
    for role in reversed(scopes):
        rows = rows.replace(group=pc.binary_join_element_wise(rows[role], rows["group"], texts(["/"])[0]))
    # A camera's running number gives each image an id of its own, or one id to a whole domain.
    if not _combinations(rows, "domain") < _combinations(rows, "domain", "group") or _combinations(
        rows, "group"
    ) == _combinations(rows, "group", "path"):
        return manifest
    example = os.path.basename(manifest.where(taken)["path"][0].as_py())
    line = (
        f"Groups are taken from the names, as {rule.what}: {count(len(rows), 'image')} in "
        f"{count(len(rows.distinct('group')), 'group')}, such as {rows['group'][0].as_py()!r} for {example}. "
        f"If that is wrong, set {option('group_pattern', NONE)} or another pattern"
    )
    return manifest.replace(
        group=pc.replace_with_mask(manifest["group"], pa.array(taken), rows["group"])
    ).noting(line)


def _says_nothing(name: str, known: set[str]) -> bool:
    """As `cat` does in `cat_frame_7`, where it is the class."""
    key = class_key(name)
    return key in known or all(word in known or is_filler(word) or part_of(word) for word in key.split())


def _combinations(rows: Manifest, *columns: str) -> int:
    return len(rows.table.group_by(columns).aggregate([]))


def _restarts(rows: Manifest, role: str) -> bool:
    """Whether two classes, say, have files of the same names. One clip cannot have a frame twice."""
    rows = rows.replace(path=pc.replace_substring_regex(rows["path"], r"\.rf\..*", "")).where(rows.has(role))
    rows = rows.replace(table=rows.table.group_by(["group", "path", role]).aggregate([]))
    repeats = len(rows) - _combinations(rows, "group", "path")
    return repeats > 0 and 2 * repeats > np.bincount(rows.numbered(role)[1]).min()
