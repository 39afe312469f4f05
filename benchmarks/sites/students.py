"""Distils a head on a transformer at an unseen site, and scores both models on the site's other images.

python -m benchmarks.sites.students RSSCN7/scale4 PACS/art_painting
"""

import argparse
import pathlib
import tempfile

import numpy as np

import dgjax
from benchmarks import program, serving
from benchmarks.sites.choice import thinned
from dgjax.algorithms import Recipe
from dgjax.data import Images, load_images
from dgjax.data.splitting.folds import group_folds
from dgjax.model import Model
from dgjax.runtime import console, storage

VERSION = 1
RECORDS = pathlib.Path(__file__).parent.parent / "results" / "students"
TEACHERS = {"Digits": "siglip_b16"}  # in place of DINOv2-small, which reads 40% of USPS
SOURCE_IMAGES = 300  # of each source
SITE_IMAGES = 400  # at most, to distil on and again to score on


def halves(site: pathlib.Path) -> list[Images]:
    """No patient is in both."""
    (images,) = (each for each in load_images(site.parent) if each.name == site.name)
    half = group_folds(images.groups, images.labels, 2, 0)
    order = np.random.default_rng(0).permutation(len(images))
    return [images.take(order[half[order] == i][:SITE_IMAGES]) for i in range(2)]


def scores(model: Model, images: Images) -> dict[str, float]:
    size = model.spec.image_size
    with tempfile.TemporaryDirectory() as folder:
        time = serving.milliseconds(dgjax.export(model, f"{folder}/model.onnx")["function"], (size, size))
    return {"accuracy": dgjax.evaluate(model, images)["accuracy"], "milliseconds": time}


def measure(site: pathlib.Path, workdir: str) -> program.Record:
    sources = [each.name for each in site.parent.iterdir() if each.is_dir() and each != site]
    data = dgjax.load_data(thinned(site.parent, SOURCE_IMAGES, workdir), sources=sorted(sources))
    backbone = TEACHERS.get(site.parent.name, "dinov2_small_concat")
    teacher = dgjax.fit(Recipe(backbone=backbone, grey=False), data, workdir)
    given, others = halves(site)
    files = [given.path(i) for i in range(len(given))]
    student = dgjax.distill(teacher, files, min_agreement=0, workdir=workdir)  # to score poor ones too
    assert not student.card["distilled"]["labels"]
    return {
        "site": f"{site.parent.name}, {site.name}",
        "images": len(given),
        "scored": len(others),
        "network": f"`{student.spec.backbone}`, {student.spec.image_size} px",
        "agreement": student.card["distilled"]["agreement"],
        "teacher": scores(teacher, others),
        "student": scores(student, others),
    }


def table() -> list[list[str]]:
    rows = [["Site", "Images", "Student", "Agreement, %", "Teacher, %", "Student, %", "Times as quick"]]
    for path in sorted(RECORDS.glob("*.json")):
        record = storage.read_record(path, "students", VERSION)
        teacher, student = record["teacher"], record["student"]
        accuracies = (f"{100 * each['accuracy']:.1f}" for each in (teacher, student))
        about = record["site"], str(record["images"]), record["network"], f"{100 * record['agreement']:.0f}"
        rows.append([*about, *accuracies, f"{teacher['milliseconds'] / student['milliseconds']:.0f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sites.students", description=__doc__)
    parser.add_argument("sites", nargs="+", type=pathlib.Path, help="domains, each in its data set's folder")
    parser.add_argument("--workdir", default="runs")
    args = parser.parse_args()
    for site in args.sites:
        path = RECORDS / f"{site.parent.name}-{site.name}.json"
        if not path.exists():
            storage.write_record(path, "students", VERSION, measure(site, args.workdir))
    print(console.table(table()))


if __name__ == "__main__":
    program.start(main)
