import dataclasses
import json

import jax
import numpy as np
import pytest

import dgjax
from dgjax.algorithms import ERM
from dgjax.distilling import distill, students
from dgjax.errors import DataError, TrainingError
from dgjax.main import main
from dgjax.model import Spec
from tests.support import CLASSES, QUICK, write_folder

SMALL = dict(backbone="tiny", image_size=12, steps=60)


@pytest.fixture(autouse=True)
def quick_learner(monkeypatch):
    monkeypatch.setitem(students.NETWORKS, "tiny", (1e3, 0.03))


@pytest.fixture(scope="module")
def teacher(data, tmp_path_factory):
    """It calls each texture by the next one's name, so a student cannot be right by any other road."""
    model = dgjax.fit(
        ERM(**QUICK | dict(steps=60), batch_norm="train"), data, tmp_path_factory.mktemp("runs")
    )
    head = jax.tree.map(lambda array: np.roll(array, 1, -1), model.params["head"])
    return dataclasses.replace(model, params=model.params | {"head": head}, path=None)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Files with nothing in their paths to label them, and their textures."""
    root = write_folder(tmp_path_factory.mktemp("drawn"), "a", per_class=25, seed=1)
    folder = tmp_path_factory.mktemp("site")
    files = sorted(root.glob("*/*/*.png"))
    return {str(file.rename(folder / f"{i:03}.png")): file.parent.name for i, file in enumerate(files)}


def answers(model, images):
    return [row["label"] for row in dgjax.predict(model, images)]


def test_a_student_answers_as_its_teacher_and_claims_none_of_its_figures(
    teacher, site, data, tmp_path, capsys
):
    dgjax.save(teacher, tmp_path / "teacher")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    command = ["distill", f"--model={tmp_path / 'teacher'}", *site, f"--out={tmp_path / 'student'}", *flags]
    assert main([*command, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["images"], printed["held_out"], printed["labels"]) == (75, 15, 0)

    student = dgjax.load(tmp_path / "student")
    others = data.sources.train[0]
    assert answers(student, others) == answers(teacher, others) == [CLASSES[i - 2] for i in others.labels]
    assert not student.card.get("expected") and "abstain" not in dgjax.predict(student, others)[0]
    card = (tmp_path / "student/card.md").read_text()
    assert "its teacher's answer on 100%" in card and "validation images" not in card


def test_labels_overrule_the_teacher(teacher, site, data):
    student = dgjax.distill(teacher, [*site], [*site.values()], **SMALL)
    assert dgjax.evaluate(student, data.sources.train[0])["accuracy"] == 1
    assert student.card["distilled"]["agreement"] == 0


def test_a_student_that_agrees_poorly_is_not_written(teacher, site, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(students.NETWORKS, "tiny", (1e3, 1e-9))
    dgjax.save(teacher, tmp_path / "teacher")
    command = ["distill", f"--model={tmp_path / 'teacher'}", *site, f"--out={tmp_path / 'student'}"]
    assert main([*command, "--backbone=tiny", "--image-size=12", "--steps=60"]) != 0
    assert "More images would help" in capsys.readouterr().err and not (tmp_path / "student").exists()


def test_always_naming_the_commonest_class_is_no_agreement():
    teacher = np.arange(20) // 18
    with pytest.raises(TrainingError, match="commonest class"):
        distill._agreement(np.zeros(20, int), teacher, np.full(20, -1), np.arange(20), least=0.8)


def test_too_few_images_are_refused_and_copies_count_once(teacher, site):
    with pytest.raises(DataError, match="30 distinct"):
        dgjax.distill(teacher, [*site][::2][:30] * 3, **SMALL)


@pytest.mark.parametrize(
    ("teacher_backbone", "image_side", "expected"),
    [
        ("dinov2_small", 64, ("resnet18", 64)),
        ("dinov2_small", 500, ("resnet18", 112)),
        ("resnet18", 500, ("mobilenetv3_large_100", 128)),
    ],
)
def test_the_student_is_the_best_with_a_tenth_of_the_work(teacher_backbone, image_side, expected):
    """DINOv2-S costs 11.3 at 224 px, ResNet-18 3.6 and MobileNetV3 0.8. Half the side costs a quarter."""
    spec = Spec(CLASSES, (), teacher_backbone, 224)
    assert students.network_for(spec, image_side, None, None) == expected
