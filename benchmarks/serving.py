"""The CPU time that an ONNX export takes for one image, in onnxruntime on one thread.

python -m benchmarks.serving
"""

import tempfile
import time
import timeit

import jax
import numpy as np
import onnxruntime

import dgjax
from dgjax.model import Model, Spec
from dgjax.nets import heads
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import console

NETWORKS = (("resnet18", 64), ("resnet18", 224), ("dinov2_small", 224))
PHOTOS = ((480, 640), (3000, 4000))


def random_model(backbone: str, size: int) -> Model:
    spec = Spec(("a", "b"), (), backbone, size, "squash:whole")
    key = jax.random.key(0)
    params, stats = get_backbone(backbone).init(key, size)
    return Model(spec, {"encoder": params, "head": heads.init_dense(key, spec.width, 2)}, {"encoder": stats})


def milliseconds(file: str, shape: tuple[int, int]) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    feed = {"images": np.random.default_rng(0).integers(0, 256, (1, *shape, 3), np.uint8)}
    seconds = timeit.repeat(lambda: session.run(None, feed), timer=time.process_time, repeat=7, number=1)
    return 1000 * float(np.median(seconds))


def main() -> None:
    lines = [["ms", "own size", *(f"{width} × {height}" for height, width in PHOTOS)]]
    with tempfile.TemporaryDirectory() as folder:
        for backbone, size in NETWORKS:
            file = dgjax.export(random_model(backbone, size), f"{folder}/{backbone}-{size}.onnx")["function"]
            times = [f"{milliseconds(file, shape):.0f}" for shape in ((size, size), *PHOTOS)]
            lines.append([f"{backbone}, {size} px", *times])
    print(console.table(lines))


if __name__ == "__main__":
    main()
