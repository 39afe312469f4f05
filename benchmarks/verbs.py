"""Times each verb, through the command line and through Python, on a small and a large input.

    python -m benchmarks.verbs [VERB…] [--json benchmarks/results/verbs.json]

The small input is 168 synthetic images and the smallest network at 32 px. The large one is 1,260 images and a
ResNet-18 at 224 px. `import` takes a ResNet-18 and a ViT-B from the hub. Each verb runs with an empty cache,
and then again. A command's time includes starting Python. The two calls share a process that has JAX already.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import dgjax
from benchmarks.measure import machine, process
from benchmarks.photos import photos
from dgjax.algorithms import ERM
from dgjax.runtime import console, storage

SIZES = {
    "small": (168, "small", 32, "timm/resnet18.a1_in1k"),
    "large": (1260, "resnet18", 224, "google/vit-base-patch16-224"),
}
CLASSES = [f"class{number}" for number in range(1000)]  # of those networks
TRAINING: dict[str, Any] = dict(weights="none", steps=10, batch_size=8)
CONFIG = (
    "--config=configs/folder.py:cpu,algorithm=erm,backbone={backbone} --config.data.root={data} "
    "--config.data.image_size={size} --workdir={out} "
) + " ".join(f"--config.algorithm.{name}={value}" for name, value in TRAINING.items())


class Input(NamedTuple):
    data: str  # three domains
    site: str  # the one that the model has not seen
    backbone: str
    size: int
    weights: str
    model: str = ""
    runs: str = ""  # a work folder with one result
    out: str = ""  # a new name for each run

    def load(self) -> dgjax.Model:
        return dgjax.load(self.model)


class Verb(NamedTuple):
    command: str  # with the fields of an `Input` in braces
    call: Callable[[Input], object] | None = None  # some verbs have no function


def train(x: Input) -> dgjax.Model:
    data = dgjax.load_data(x.data, target="c", image_size=x.size)
    model = dgjax.fit(ERM(backbone=x.backbone, **TRAINING), data, x.out)
    dgjax.evaluate(model, data.target)
    return model


VERBS = {
    "data": Verb("data {data}", lambda x: dgjax.load_data(x.data)),
    "train": Verb(f"train {CONFIG} --config.data.target=c", train),
    "sweep": Verb(f"sweep {CONFIG} --targets=c --seeds=0,1"),
    "report": Verb("report {runs}"),
    "predict_one": Verb(
        "predict --model={model} {site}/2/2.jpg", lambda x: dgjax.predict(x.load(), f"{x.site}/2/2.jpg")
    ),
    "predict": Verb("predict --model={model} {site}", lambda x: dgjax.predict(x.load(), x.site)),
    "evaluate": Verb("evaluate --model={model} {site}", lambda x: dgjax.evaluate(x.load(), x.site)),
    "evaluate_page": Verb("evaluate --model={model} {site} --out={out}.html"),
    "pick": Verb(
        "pick --model={model} {site} --count=20 --out={out}.csv",
        lambda x: dgjax.pick(x.load(), x.site, count=20, out=f"{x.out}.csv"),
    ),
    "adapt": Verb("adapt --model={model} {site} --out={out}", lambda x: dgjax.adapt(x.load(), x.site)),
    "monitor": Verb("monitor --model={model} {site}", lambda x: dgjax.monitor(x.load(), [x.site])),
    "distill": Verb(
        "distill --model={model} {site} --steps=10 --min-agreement=0 --out={out} --workdir={out}-runs",
        lambda x: dgjax.distill(x.load(), x.site, steps=10, min_agreement=0, workdir=x.out),
    ),
    "analyze": Verb(
        "analyze --model={model} {data} --out={out}", lambda x: dgjax.analyze(x.load(), x.data, out=x.out)
    ),
    "import": Verb(
        f"import {{weights}} --classes={','.join(CLASSES)} --out={{out}}",
        lambda x: dgjax.import_model(x.weights, classes=CLASSES),
    ),
    "export_onnx": Verb(
        "export --model={model} --out={out}.onnx", lambda x: dgjax.export(x.load(), f"{x.out}.onnx")
    ),
    "export_jax": Verb(
        "export --model={model} --out={out}.jax", lambda x: dgjax.export(x.load(), f"{x.out}.jax")
    ),
}


def run_command(verb: str, x: Input) -> None:
    words = [word.format(**x._asdict()) for word in shlex.split(VERBS[verb].command)]
    done = subprocess.run([sys.executable, "-m", "dgjax.main", *words], capture_output=True, text=True)
    if done.returncode not in (0, 3):  # 3 is drift
        raise RuntimeError(f"dgjax {shlex.join(words)} failed:\n{done.stderr}")


def run_call(verb: str, x: Input) -> None:
    call = VERBS[verb].call
    assert call
    call(x)


def twice(run: Callable[[str, Input], None], verb: str, x: Input) -> dict[str, list[float]]:
    seconds, cpu_seconds = [], []
    for number in range(2):
        start, cpu_start = time.perf_counter(), sum(os.times()[:4])
        run(verb, x._replace(out=f"{x.out}{number}"))
        seconds.append(round(time.perf_counter() - start, 2))
        cpu_seconds.append(round(sum(os.times()[:4]) - cpu_start, 2))
    return {"seconds": seconds, "cpu_seconds": cpu_seconds}


def measure(run: Callable[[str, Input], None], verb: str, x: Input) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder, process() as worker:
        with mock.patch.dict(os.environ, DGJAX_CACHE=f"{folder}/cache"):  # the first job starts the worker
            job = worker.submit(twice, run, verb, x._replace(out=f"{folder}/out"))
        return job.result()


def prepared(size: str, verbs: list[str], folder: str) -> Input:
    count, backbone, pixels, weights = SIZES[size]
    x = Input(str(photos(count)), str(photos(count) / "c"), backbone, pixels, weights, out=f"{folder}/{size}")
    run_command("train", x)
    if "import" in verbs:
        dgjax.import_model(x.weights, classes=CLASSES)  # so that no download is timed
    (model,) = storage.resolve(x.out).glob("stages/*/model")
    return x._replace(model=str(model), runs=x.out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("verbs", nargs="*", default=[*VERBS], help=", ".join(VERBS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=[*SIZES])
    parser.add_argument("--json", metavar="FILE", help="also save the timings, after each row")
    args = parser.parse_args()
    if unknown := set(args.verbs) - VERBS.keys():
        parser.error(f"No verb is named {', '.join(unknown)}.")
    record: dict[str, Any] = {"machine": machine(), "rows": []}
    lines = [["verb", "input", "through", "first, s", "again, s", "first, CPU s", "again, CPU s"]]
    with tempfile.TemporaryDirectory() as folder:
        for size in args.sizes:
            x = prepared(size, args.verbs, folder)
            for verb in args.verbs:
                ways = {"command": run_command} | ({"Python": run_call} if VERBS[verb].call else {})
                for way, run in ways.items():
                    found = measure(run, verb, x)
                    record["rows"].append({"verb": verb, "input": size, "through": way, **found})
                    lines.append([verb, size, way, *map(str, found["seconds"] + found["cpu_seconds"])])
                if args.json:
                    storage.write_record(args.json, "verbs", 1, record)
    print(console.table(lines))


if __name__ == "__main__":
    main()
