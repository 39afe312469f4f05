import os

import pytest

from dgjax.errors import StorageError
from dgjax.runtime.outputs import check_output, first_bytes


def is_sheet(file):
    return first_bytes(file).startswith(b"sheet")


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/labels.csv").write_text("path,label\n")
    return tmp_path / "data/labels.csv"


def test_a_strange_file_goes_only_with_overwrite(labels):
    with pytest.raises(StorageError, match=r"The sheet would replace .*labels\.csv.*--overwrite"):
        check_output(labels, "sheet", is_own=is_sheet)
    check_output(labels, "sheet", is_own=is_sheet, overwrite=True)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_stays_under_any_of_its_names(labels, tmp_path, link):
    link(labels, tmp_path / "other")
    for output, source in [(labels, labels), (tmp_path / "other", labels), (labels, tmp_path / "other")]:
        with pytest.raises(StorageError, match="is an input"):
            check_output(output, "sheet", is_own=lambda file: True, inputs=[source], overwrite=True)


def test_an_input_folder_keeps_all_but_an_earlier_output(labels, tmp_path):
    (tmp_path / "folder").symlink_to(labels.parent)
    (tmp_path / "file").symlink_to(labels)
    (tmp_path / "elsewhere.png").write_text("an image")
    (labels.parent / "linked.png").symlink_to(tmp_path / "elsewhere.png")
    for name in ("data/labels.csv", "folder/labels.csv", "file", "data/linked.png"):
        for source in ("data", "folder"):
            with pytest.raises(StorageError, match="is part of"):
                check_output(tmp_path / name, "sheet", inputs=[tmp_path / source], overwrite=True)
    (labels.parent / "sheet.png").write_text("sheet")
    check_output(labels.parent / "sheet.png", "sheet", is_own=is_sheet, inputs=[labels.parent])


def test_what_has_nothing_to_lose_is_free_and_a_folder_is_not(tmp_path):
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    for name in ("new", "empty", "pipe"):
        check_output(tmp_path / name, "sheet", is_own=is_sheet, inputs=[tmp_path, tmp_path / "missing"])
    with pytest.raises(StorageError, match="is a folder"):
        check_output(tmp_path, "sheet", overwrite=True)
