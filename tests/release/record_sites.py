"""Records a recipe, adapted and imported models, and a sweep with adaptation, as commit 52916ba stored them.

    PYTHONPATH=RELEASE python tests/release/record_sites.py FOLDER

It uses only what that release has, so the tests can run the same code on today's dgjax.
"""

import contextlib
import io
import json
import os
import pathlib
import shutil
import sys
import tempfile

import flax.linen as nn
import numpy as np
from PIL import Image

import dgjax
from dgjax.algorithms import ERM, Recipe
from dgjax.main import main

CLASSES = ("bars", "checks", "stripes")
SIDE = 12
CONFIG = """
def get_config(text=""):
    erm = dict(name="erm", backbone="small", steps=40, batch_size=8, lr=0.01, augmentation="none")
    return dict(data=dict(root="sites", target="d", image_size=12), algorithm=erm)
"""
SWEEP = ["sweep", "--config=sites.py", "--workdir=sweep", "--seeds=0", "--targets=d", "--adapt=0,2"]


class Wide(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.BatchNorm(not train, momentum=0.8)(nn.Conv(16, (3, 3))(x))).mean((1, 2))


dgjax.register_backbone("wide", Wide)


def write_inputs():
    """Three textures at four sites, of which d is the dimmest, and foreign images that have no texture."""
    pathlib.Path("sites.py").write_text(CONFIG)
    random = np.random.RandomState(0)
    y, x = np.indices((SIDE, SIDE)) // 2
    textures = dict(zip(CLASSES, (x % 2, (x + y) % 2, y % 2), strict=True))
    tints = {"a": (1, 0.9, 0.8), "b": (0.8, 1, 0.9), "c": (0.9, 0.8, 1), "d": (0.85, 0.8, 0.8)}
    for site, tint in tints.items():
        for name, texture in textures.items():
            for index in range(20):
                contrast = random.uniform(0.3, 0.9)
                pixels = (0.5 + contrast * (texture[..., None] - 0.5)) * tint
                _save(f"sites/{site}/{name}/{index:02}.bmp", pixels + random.normal(0, 0.1, pixels.shape))
    for index in range(12):
        colour = np.roll([0.9, 0.1, 0.1], index)
        _save(f"foreign/{index:02}.bmp", colour + random.normal(0, 0.1, (SIDE, SIDE, 3)))


def _save(path, pixels):
    """A bitmap, whose bytes depend on no compressor's version."""
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * pixels.clip(0, 1)).astype(np.uint8)).save(path)


def command(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*argv, "--json", "--quiet"]) == 0
    return json.loads(printed.getvalue())


def predictions(model):
    """For a source, the new site and the foreign images: a list for each field of `predict`."""
    found = {}
    for folder in ("sites/a", "sites/d", "foreign"):
        rows = dgjax.predict(model, sorted(map(str, pathlib.Path(folder).rglob("*.bmp"))))
        fields = [name for name in ("label", "probability", "unfamiliar", "abstain") if name in rows[0]]
        found[folder] = {name: [row[name] for row in rows] for name in fields}
    return found


def report():
    fields = ("dataset", "algorithm", "target", "mean", "seeds", "difference")
    return [{field: row[field] for field in fields} for row in command("report", "sweep")]


def store_models(classifiers):
    data = dgjax.load_data("sites", target="d", image_size=SIDE)
    erm = ERM(backbone="wide", steps=40, batch_size=8, lr=0.03, augmentation="none", batch_norm="train")
    dgjax.save(dgjax.fit(Recipe(backbone="wide", grey=False), data, "scratch"), "site_models/recipe")
    dgjax.save(dgjax.fit(erm, data, "scratch"), "site_models/erm")
    for file in pathlib.Path("sites/d").glob("*/0[0-4].bmp"):
        pathlib.Path("labelled", file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, pathlib.Path("labelled", file.parent.name))
    for base, method, site in [
        ("recipe", "shift", "sites/d"),
        ("recipe", "labels", "labelled"),
        ("erm", "prototypes", "sites/d"),
        ("erm", "batch_norm", "sites/d"),
    ]:
        out = f"--out=site_models/{base}_{method}"
        command("adapt", f"--model=site_models/{base}", site, f"--method={method}", out)
    pathlib.Path("classifier").mkdir()
    classifiers.write("vit", pathlib.Path("classifier"))
    command("import", "classifier", "--out=site_models/imported")


if __name__ == "__main__":
    from tests.inference import classifiers

    out = pathlib.Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["DGJAX_CACHE"] = f"{scratch}/cache"
        sys.orig_argv[1:] = ["record_sites.py"]
        write_inputs()
        store_models(classifiers)
        command(*SWEEP)
        models = sorted(pathlib.Path("site_models").iterdir())
        record = {"predictions": {each.name: predictions(dgjax.load(each)) for each in models}}
        record["report"] = report()
        for folder in ("site_models", "sweep"):
            for file in [*pathlib.Path(folder).rglob("*.json"), *pathlib.Path(folder).rglob("*.md")]:
                file.write_text(file.read_text().replace(scratch, "/data/example"))
            shutil.copytree(folder, out / "stored" / folder)
    (out / "record_sites.json").write_text(json.dumps(record) + "\n")
