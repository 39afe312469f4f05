"""State dicts that PyTorch itself wrote, in both of its layouts."""

import contextlib
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from dgjax.errors import WeightsError
from dgjax.weights.fetch import read_file
from dgjax.weights.notes import stored_classes
from tests.nets.references import FOLDER

layouts = pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])


@layouts
def test_tensors_keep_their_values_strides_and_types(name):
    tensors = read_file(FOLDER / name, name).tensors
    grid = np.arange(12).reshape(3, 4)
    expected = dict(grid=grid, view=grid.T[1:], half=grid, brain=grid, count=7, parameter=grid + 1)
    assert {k: v.astype(float).tolist() for k, v in tensors.items()} == {
        k: np.asarray(v).tolist() for k, v in expected.items()
    }
    assert [str(tensors[k].dtype) for k in ("half", "brain", "count")] == ["float16", "bfloat16", "int64"]


def test_a_call_in_the_file_is_not_made(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with zipfile.ZipFile(tmp_path / "model.pth", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"weight": MakesFolder()}, protocol=2))
    assert read_file(tmp_path / "model.pth", "model.pth").tensors == {}
    assert not (tmp_path / "made").exists()


@layouts
def test_a_file_cut_short_is_refused(name, tmp_path):
    content = (FOLDER / name).read_bytes()
    for length in [*range(0, len(content), 37), len(content) - 1]:
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(WeightsError, match="damaged"):
            read_file(tmp_path / name, name)


@pytest.mark.parametrize("name", ["zip.pth", "legacy.pth", "checkpoint_legacy.pth"])
@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(place=strategies.floats(0, 1, exclude_max=True), byte=strategies.integers(0, 255))
def test_a_wrong_byte_raises_nothing_but_a_weights_error(name, tmp_path_factory, place, byte):
    content = bytearray((FOLDER / name).read_bytes())
    content[int(place * len(content))] = byte
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content)
    with contextlib.suppress(WeightsError):
        assert all(isinstance(tensor, np.ndarray) for tensor in read_file(path, name).tensors.values())


@pytest.mark.parametrize("name", ["checkpoint2.pth", "checkpoint5.pth", "checkpoint_legacy.pth"])
def test_a_training_checkpoint_gives_its_networks_and_classes_whatever_else_it_holds(name):
    tensors, notes = read_file(FOLDER / name, name)
    assert {key: each.tolist() for key, each in tensors.items()} == {
        "state_dict.0.weight": [[1, 2]],
        "whole.0.weight": [[1, 2]],
    }
    assert stored_classes(notes) == {
        "args.class_names": ["cat", "chien à poils"],
        "idx_to_class": ["cat", "dog"],
    }


def test_a_list_that_holds_itself_or_is_shared_is_read_once(tmp_path):
    shared = [0.5]
    shared.append(shared)
    for _ in range(60):
        shared = [shared, shared]
    with zipfile.ZipFile(tmp_path / "model.pth", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"history": shared, "classes": ["a", "b"]}))
    assert read_file(tmp_path / "model.pth", "model.pth").notes == {"classes": ["a", "b"]}


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b"\x08\x08\x12\x07pytorch", "ONNX"),
        (pickle.dumps({"a": 1}), "a pickle that torch.save did not write"),
        (zipped("model/data.pkl", "model/constants.pkl"), "TorchScript"),
        (zipped("run/best.pth"), "run/best.pth.*unpack"),
    ],
    ids=range(7),
)
def test_another_kind_of_file_is_named_and_not_called_damaged(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(WeightsError, match=cause) as caught:
        read_file(tmp_path / "file", "file")
    assert "damaged" not in str(caught.value)
