"""Models from a loopback copy of the hub."""

import shutil
import socket

import numpy as np
import pytest
from safetensors.numpy import save

import dgjax
from dgjax.errors import WeightsError
from dgjax.runtime import hub
from dgjax.weights import load_weights, weights_identity
from tests.hub import serving
from tests.inference.classifiers import shard, write
from tests.nets.references import formula_weights
from tests.support import assert_identical


def forget():
    """As a new process would."""
    hub.refresh_once.cache_clear()
    hub.checksum.cache_clear()


@pytest.fixture
def server(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "hub") as server:
        server.files["some/net/config.json"] = b"{}"
        forget()
        yield server
    forget()


def unplug(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize("failures", [{"HEAD": [429]}, {"HEAD": [429, 429, 503]}, {"GET": [429]}])
def test_a_busy_hub_is_asked_again(server, failures):
    server.failures = failures
    assert hub.find("some/net", "config.json").read_bytes() == b"{}"
    assert not any(failures.values())


def test_a_hub_that_stays_busy_is_not_blamed_on_the_name(server):
    server.failures = {"HEAD": [429] * 20}
    with pytest.raises(WeightsError, match=r"429.*later.*HF_TOKEN"):
        hub.find("some/net", "config.json")


def test_a_gated_model_says_what_to_do_and_that_works(server, monkeypatch):
    server.token = "made-up"
    with pytest.raises(WeightsError, match=r"gated.*Accept its terms.*HF_TOKEN"):
        hub.find("some/net", "config.json")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert hub.find("some/net", "config.json")


def test_a_missing_model_is_an_error_and_a_missing_file_is_not(server):
    with pytest.raises(WeightsError, match=r"Not Found.*Check the name"):
        hub.find("other/net", "config.json")
    assert hub.find("some/net", "absent.json") is None
    assert hub.find("some/net", "absent.json", "config.json").name == "config.json"


def test_being_offline_is_an_error_without_waiting(server, monkeypatch):
    unplug(monkeypatch)
    with pytest.raises(WeightsError, match="Check the connection"):
        hub.find("some/net", "config.json")
    server.sleep.assert_not_called()


def publish(server, folder):
    server.files = {f"some/net/{file.name}": file.read_bytes() for file in folder.glob("*.*")}


def test_a_sharded_model_without_a_processor_imports_and_then_does_so_offline(server, tmp_path, monkeypatch):
    write("vit", tmp_path)
    whole = dgjax.import_model(tmp_path)
    shard(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    publish(server, tmp_path)
    assert_identical(dgjax.import_model("some/net").params, whole.params)
    unplug(monkeypatch)
    assert dgjax.import_model("some/net").spec.image_size == 32


def test_an_import_takes_the_latest_revision(server, tmp_path):
    kernels = []
    for name in ("vit", "siglip"):
        write(name, tmp_path)
        publish(server, tmp_path)
        kernels.append(dgjax.import_model("some/net").params["encoder"]["stem"]["projection"]["kernel"])
    assert not np.array_equal(*kernels)


@pytest.mark.parametrize("model", ["some/net", pytest.param("timm/resnet18.tv_in1k", marks=pytest.mark.full)])
def test_weights_that_changed_upstream_get_a_new_key_and_keep_it_offline(
    model, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path / "cache"))
    keys = {model}
    for bias in (1, 2):
        forget()
        tensors = formula_weights("resnet18") | {"bn1.bias": np.full(64, bias, "f")}
        server.files = {f"{model}/model.safetensors": save(tensors)}
        keys.add(key := weights_identity(model))
        assert (load_weights("resnet18", model)[0]["stem"]["bn1"]["bias"] == bias).all()
    assert len(keys) == 3
    unplug(monkeypatch)
    for _ in ("with the hub's cache", "with the ported weights alone"):
        forget()
        assert weights_identity(model) == key
        shutil.rmtree(tmp_path / "hub", ignore_errors=True)


def test_default_weights_keep_their_name_with_no_network_and_no_cache(server, tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path / "cache"))
    unplug(monkeypatch)
    assert weights_identity("timm/resnet50.tv_in1k") == "timm/resnet50.tv_in1k"
