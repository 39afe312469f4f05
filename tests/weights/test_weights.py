import functools
import hashlib
import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from dgjax.errors import StorageError, WeightsError
from dgjax.nets.backbones import get_backbone
from dgjax.weights import load_weights, weights_identity
from tests.nets.references import IMAGES, assert_close, formula_weights, ported, recorded

LARGE = pytest.mark.skipif(
    "DGJAX_TEST_LARGE" not in os.environ, reason="downloads up to 1 GB: set DGJAX_TEST_LARGE=1"
)
ON_EVERY_MIRROR = {"microsoft/resnet-50", "facebook/dinov2-small"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DGJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", f"127.0.0.1,{os.environ.get('no_proxy', '')}")
    yield tmp_path / "weights"
    shutil.rmtree(tmp_path)  # Each copy of the weights is 45 MB.


@pytest.fixture(scope="module")
def tensors():
    return formula_weights("resnet18")


@pytest.fixture(scope="module")
def file(tmp_path_factory, tensors):
    path = tmp_path_factory.mktemp("served") / "resnet18.safetensors"
    save_file(tensors, path)
    return path


@pytest.fixture(scope="module")
def server(file):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=file.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    "name, source, reference",
    [
        pytest.param("resnet18", "timm/resnet18.tv_in1k", "resnet18.tv_in1k", marks=pytest.mark.full),
        pytest.param("resnet50", "timm/resnet50.tv_in1k", "resnet50.tv_in1k", marks=LARGE),
        pytest.param("resnet18", "microsoft/resnet-18", "microsoft/resnet-18", marks=pytest.mark.full),
        pytest.param("resnet50", "microsoft/resnet-50", "microsoft/resnet-50", marks=LARGE),
        pytest.param("dinov2_small", "facebook/dinov2-small", "dinov2_small", marks=LARGE),
        pytest.param(
            "dinov2_small_concat", "facebook/dinov2-small", "dinov2_small_concat", marks=pytest.mark.full
        ),
        pytest.param("dinov2_base_concat", "facebook/dinov2-base", "dinov2_base_concat", marks=LARGE),
        pytest.param("dinov2_large_concat", "facebook/dinov2-large", "dinov2_large_concat", marks=LARGE),
        pytest.param("vit_b16", "google/vit-base-patch16-224", "vit_b16", marks=LARGE),
        pytest.param("siglip_b16", "google/siglip-base-patch16-224", "siglip_b16", marks=LARGE),
    ],
)
def test_pretrained_features_agree_with_timm_and_transformers(name, source, reference):
    try:
        params, stats = load_weights(name, source)
    except WeightsError as error:
        refused = "Check the name" in str(error)
        if not (refused or "Cannot get" in str(error)) or (refused and source in ON_EVERY_MIRROR):
            raise
        pytest.skip(f"{'this mirror lacks the model' if refused else 'the hub is unreachable'}: {error}")
    features, _ = jax.jit(get_backbone(name).apply)(params, stats, IMAGES[name])
    assert_close(features, recorded(reference))


@pytest.mark.full
@pytest.mark.parametrize("name", ["dinov2_small_concat", "siglip_b16"])
def test_transformers_agree_on_weights_that_need_no_hub(name):
    weights = ported(name, formula_weights(name), "formula")
    features, _ = jax.jit(get_backbone(name).apply)(weights["params"], weights["stats"], IMAGES[name])
    assert_close(features, recorded(f"{name}.formula"))


def test_a_file_is_known_by_its_content(file, tensors, cache, tmp_path):
    params, stats = load_weights("resnet18", str(file))
    kernel = params["layer2"]["unit0"]["conv_shortcut"]["kernel"]
    assert isinstance(kernel, np.ndarray)
    np.testing.assert_array_equal(kernel[0, 0], tensors["layer2.0.downsample.0.weight"][..., 0, 0].T)
    np.testing.assert_array_equal(stats["stem"]["bn1"]["var"], tensors["bn1.running_var"])

    copy = str(shutil.copy(file, tmp_path / "copy"))
    jax.tree.map(np.testing.assert_array_equal, load_weights("resnet18", copy), (params, stats))
    assert len(list(cache.iterdir())) == 1
    save_file(tensors | {"bn1.bias": np.ones(64, "f")}, copy)
    assert weights_identity(copy) != weights_identity(str(file))
    assert (load_weights("resnet18", copy)[0]["stem"]["bn1"]["bias"] == 1).all()


def test_an_address_is_checked_and_then_never_needed_again(file, server):
    checksum = hashlib.sha256(file.read_bytes()).hexdigest()[:8]
    served = file.with_name(f"resnet18-{checksum}.pth")
    served.hardlink_to(file)
    first = load_weights("resnet18", f"{server}/{served.name}")
    served.rename(served.with_name("resnet18-00000000.pth"))
    jax.tree.map(np.testing.assert_array_equal, load_weights("resnet18", f"{server}/{served.name}"), first)
    with pytest.raises(WeightsError, match="checksum is not the recorded one"):
        load_weights("resnet18", f"{server}/resnet18-00000000.pth")


@pytest.mark.parametrize(
    "backbone, source, message",
    [
        ("resnet18", "{server}/absent.pth", "Cannot download.*404"),
        ("resnet18", "{server}/", "sent a web page"),
        ("resnet18", "file://{file}", "must start with https"),
        ("resnet18", "weights/absent.pth", "no weights file"),
        ("resnet50", "{file}", "do not fit resnet50.*backbone resnet18"),
        ("alexnet", "{file}", "do not fit alexnet.*backbone resnet18"),
        ("small", "{file}", "trains from scratch"),
    ],
)
def test_bad_sources_are_explained_and_leave_nothing(backbone, source, message, file, server, cache):
    with pytest.raises(WeightsError, match=message):
        load_weights(backbone, source.format(file=file, server=server))
    assert not list(cache.glob("*"))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"layer1.2.conv1.weight": np.zeros(1)}, "no place for layer1.2.conv1.weight"),
        ({"bn1.bias": np.full(64, np.nan)}, "bn1.bias is not finite"),
        ({"bn1.bias": np.zeros(1)}, r"bn1.bias has the shape \(1,\)"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tensors, change, message):
    with pytest.raises(WeightsError, match=message):
        ported("resnet18", tensors | change, "changed")


# Orbax abandons its other reads when one fails.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_damaged_or_newer_cache_is_explained(file, cache):
    load_weights("resnet18", str(file))
    (folder,) = cache.iterdir()
    largest = max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(WeightsError, match=f"{folder.name} are damaged. Delete"):
        load_weights("resnet18", str(file))
    (folder / "weights.json").write_text('{"format": "dgjax.weights", "version": 99}')
    with pytest.raises(StorageError, match="Upgrade dgjax"):
        load_weights("resnet18", str(file))


def python(program, *args, **environment):
    command = [sys.executable, "-c", program, *map(str, args)]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


NAMING_ALONE = """
import sys
from dgjax import weights
weights.sources.ported("resnet18", "timm/resnet18.tv_in1k").mkdir()
weights.weights_identity("timm/resnet18.tv_in1k")
print({"jax", "orbax", "huggingface_hub"} & set(sys.modules))
"""


def test_naming_default_weights_that_were_ported_imports_nothing_slow():
    assert python(NAMING_ALONE).communicate(timeout=120)[0] == "set()\n"


def test_training_takes_one_network_of_a_checkpoint_and_a_folder(tensors, tmp_path):
    averaged = tensors | {"bn1.bias": np.ones(64, "f")}
    both = {f"model.{name}": each for name, each in tensors.items()}
    both |= {f"ema.{name}": each for name, each in averaged.items()}
    (tmp_path / "run").mkdir()
    save_file(both, tmp_path / "run" / "model.safetensors")
    with pytest.raises(WeightsError, match=r"several networks.*as in \S+run#"):
        load_weights("resnet18", f"{tmp_path}/run")
    assert (load_weights("resnet18", f"{tmp_path}/run#ema")[0]["stem"]["bn1"]["bias"] == 1).all()
    assert weights_identity(f"{tmp_path}/run#ema") != weights_identity(f"{tmp_path}/run#model")


ONE_OF_TWO = """
import os, sys, jax
address, me, source, *caches = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(me), cluster_detection_method="deactivate", coordinator_bind_address=address
)
from dgjax.weights import load_weights
for cache in caches:
    os.environ["DGJAX_CACHE"] = cache
    params, _ = load_weights("resnet18", source)
print(float(params["stem"]["bn1"]["bias"][0]))
"""


@pytest.mark.full
def test_processes_of_one_job_load_without_waiting_for_each_other(file, tensors, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    load_weights("resnet18", str(file))
    caches = [[tmp_path / "first"] * 2, [tmp_path / "second", tmp_path / "second", tmp_path]]
    hosts = [python(ONE_OF_TWO, address, me, file, *caches[me]) for me in (0, 1)]
    try:
        printed = [host.communicate(timeout=120)[0].splitlines()[-1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert printed == [str(float(tensors["bn1.bias"][0]))] * 2
