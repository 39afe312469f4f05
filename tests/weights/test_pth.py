"""State dicts that PyTorch itself wrote, in both of its layouts."""

import contextlib
import os
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies

from dgjax.errors import WeightsError
from dgjax.weights.fetch import read_tensors
from tests.nets.references import FOLDER

layouts = pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])


@layouts
def test_tensors_keep_their_values_strides_and_types(name):
    tensors = read_tensors(FOLDER / name, name)
    grid = np.arange(12).reshape(3, 4)
    expected = dict(grid=grid, view=grid.T[1:], half=grid, brain=grid, count=7, parameter=grid + 1)
    assert {k: v.astype(float).tolist() for k, v in tensors.items()} == {
        k: np.asarray(v).tolist() for k, v in expected.items()
    }
    assert [str(tensors[k].dtype) for k in ("half", "brain", "count")] == ["float16", "bfloat16", "int64"]


def test_a_call_in_the_file_is_refused_and_not_made(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with zipfile.ZipFile(tmp_path / "model.pth", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"weight": MakesFolder()}, protocol=2))
    with pytest.raises(WeightsError, match=r"asks to call \w+.mkdir.*save_model"):
        read_tensors(tmp_path / "model.pth", "model.pth")
    assert not (tmp_path / "made").exists()


@layouts
def test_a_file_cut_short_is_refused(name, tmp_path):
    content = (FOLDER / name).read_bytes()
    for length in [*range(0, len(content), 37), len(content) - 1]:
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(WeightsError, match="damaged"):
            read_tensors(tmp_path / name, name)


@layouts
@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(place=strategies.floats(0, 1, exclude_max=True), byte=strategies.integers(0, 255))
def test_a_wrong_byte_raises_nothing_but_a_weights_error(name, tmp_path_factory, place, byte):
    content = bytearray((FOLDER / name).read_bytes())
    content[int(place * len(content))] = byte
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(content)
    with contextlib.suppress(WeightsError):
        assert all(isinstance(tensor, np.ndarray) for tensor in read_tensors(path, name).values())


def test_a_training_checkpoint_gives_its_one_network():
    assert read_tensors(FOLDER / "checkpoint.pth", "checkpoint")["weight"].tolist() == [[1, 2]]
    with pytest.raises(WeightsError, match="several networks: state_dict, state_dict_ema"):
        read_tensors(FOLDER / "two_networks.pth", "checkpoint")
