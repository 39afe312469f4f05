"""A save is stopped at each of its changes to the disk in turn, by a kill or by an error."""

import dataclasses
import errno
import itertools
import os

import jax
import numpy as np
import pytest

import dgjax
from dgjax.errors import StorageError
from dgjax.inference import exporting
from tests.inference.test_exporting import random_model
from tests.support import assert_identical

CHANGES = ("replace", "rename", "link", "symlink", "unlink", "rmdir")
OLD = dataclasses.replace(random_model(0, context="tiny"), card={"protocol": "old"})
NEW = dataclasses.replace(random_model(1), card={"protocol": "new"})


class Killed(BaseException):
    pass


def stopped(write, at, how):
    """Whether `write` reached its change number `at`. After a kill, no handler can change the disk either."""
    count = itertools.count()

    def failing(function):
        def change(*arguments, **options):
            number = next(count)
            if how == "kill" and number >= at:
                raise Killed
            if number == at:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, failing(getattr(os, name)))
        try:
            write()
        except (Killed, StorageError) as error:
            return error
    return next(count) > at


def visible(folder):
    """Each file's bytes, sorted, since safetensors writes its metadata in any order."""
    files = filter(os.path.exists, folder.glob("[!.]*"))
    return {file.name: np.sort(np.fromfile(file, np.uint8)).tobytes() for file in files}


@pytest.fixture(autouse=True)
def no_compiling(monkeypatch):
    def functions(model):
        content = bytes(jax.tree.leaves(model)[0])
        return dict.fromkeys(["function", "context"] if model.spec.context else ["function"], content)

    monkeypatch.setattr(exporting, "_as_jax", functions)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def export(model, folder, **options):
    dgjax.export(model, folder / "model.jax", **options)


@pytest.mark.parametrize(
    ("write", "old", "how"),
    [
        (dgjax.save, OLD, "kill"),
        (dgjax.save, None, "kill"),
        (export, OLD, "error"),
        pytest.param(dgjax.save, OLD, "error", marks=pytest.mark.full),
        pytest.param(export, OLD, "kill", marks=pytest.mark.full),
        pytest.param(export, None, "kill", marks=pytest.mark.full),
    ],
)
def test_the_files_change_all_at_once_and_a_rerun_works(write, old, how, tmp_path):
    write(NEW, tmp_path / "whole")
    new = visible(tmp_path / "whole") | {"notes.txt": b"!"}
    for at in itertools.count():
        folder = tmp_path / str(at)
        folder.mkdir()
        (folder / "notes.txt").write_text("!")
        if old:
            write(old, folder)
        before = visible(folder)
        outcome = stopped(lambda: write(NEW, folder, overwrite=bool(old)), at, how)  # noqa: B023
        if not outcome:
            break
        assert visible(folder) in ([before] if isinstance(outcome, StorageError) else [before, new]), at
        write(NEW, folder, overwrite=bool(old))
        assert visible(folder) == new and sorted(os.listdir(folder)) == sorted(new), at
        assert not any(file.is_symlink() for file in folder.iterdir())
    assert at > 15


@pytest.mark.parametrize("old", [None, OLD], ids=["first", "replacing"])
def test_without_links_a_kill_still_leaves_one_whole_model(old, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "symlink", refuse)
    for at in itertools.count():
        folder = tmp_path / str(at)
        if old:
            dgjax.save(old, folder)
        if not stopped(lambda: dgjax.save(NEW, folder, overwrite=bool(old)), at, "kill"):  # noqa: B023
            break
        if old:
            found = dgjax.load(folder)
            assert_identical(found.params, (NEW if found.card == NEW.card else OLD).params)
        dgjax.save(NEW, folder, overwrite=bool(old))
        assert dgjax.load(folder).card == NEW.card and not list(folder.glob(".spec*"))


def test_a_link_of_the_users_stays(tmp_path):
    (tmp_path / "model.jax").symlink_to("kept.jax")
    export(NEW, tmp_path)
    assert (tmp_path / "model.jax").is_symlink() and (tmp_path / "kept.jax").stat().st_size
