"""The models here are built by hand on a backbone whose three features are an image's mean colour.

Red and green are the classes. Blue tells the domains apart, and the head ignores it.
"""

import dataclasses
import io
import json
from xml.etree import ElementTree

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.analysis import drawing, tsne
from dgjax.analysis.run import ANALYSES
from dgjax.analysis.study import within_class_share
from dgjax.data import Images
from dgjax.errors import ConfigError, DataError, StorageError
from dgjax.main import main
from dgjax.model import Mask, Model, Spec
from dgjax.nets.backbones import get_backbone
from dgjax.nets.unet import UNet


class MeanColour(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return x.mean((1, 2)) * self.param("gain", nn.initializers.ones, 3)


dgjax.register_backbone("colour", MeanColour, mean=(0, 0, 0), std=(0.5, 0.5, 0.5))
CLASSES = ("green", "red")
HEAD = np.array([[0, 4], [4, 0], [0, 0]], np.float32)


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), tuple(map(int, colour))).save(file, "PNG")
    return file.getvalue()


def domain(name, blue, wrong=0, count=40, classes=CLASSES):
    """Half green, half red. The last `wrong` red images are labelled green."""
    looks = np.arange(count) * 2 // count
    noise = np.random.default_rng(blue).choice(16**3, count, replace=False)[:, None] // [1, 16, 256] % 16
    colours = np.array([[40, 200, blue], [200, 40, blue]])[looks] + noise
    return Images.from_bytes(name, classes, [*map(png, colours)], looks * (np.arange(count) < count - wrong))


def plain(classes=CLASSES, **spec):
    encoder, _ = get_backbone("colour").init(jax.random.key(0), 8)
    params = {"encoder": encoder, "head": {"kernel": np.pad(HEAD, ((0, 0), (0, len(classes) - 2)))}}
    return Model(Spec(classes, ("a", "b"), "colour", 8, **spec), params, {})


def with_parts(model, stats=None, **parts):
    return Model(model.spec, model.params | parts, stats or {})


def masked(**spec):
    """Its masks keep red and green and drop blue."""
    model = plain(masks=(Mask("colour", "threshold"),), **spec)
    mask = {"kernel": np.zeros((3, 3), np.float32), "bias": np.float32([-9, -9, 9])}
    return with_parts(model, generator0=model.params["encoder"], mask0=mask)


def mapping():
    """Its U-Net adds 0.2 to the normalised blue channel, which is 0.1 of a pixel's range."""
    unet = UNet(2, 1, residual=True)
    params, stats = unet.init(jax.random.key(0))
    params["out"]["bias"] = np.float32([0, 0, 0.2])
    return with_parts(plain(mapper=unet), {"mapper": stats}, mapper=params)


def texts(folder, name):
    root = ElementTree.parse(folder / f"{name}.svg").getroot()
    return [node.text or "" for node in root.iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(scope="module")
def domains():
    return [domain("a", 0), domain("b", 100), domain("t", 230, wrong=5)]


@pytest.fixture(scope="module")
def full(domains, tmp_path_factory):
    out = tmp_path_factory.mktemp("analysis")
    return dgjax.analyze(masked(), domains, out=out), out


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    """The result of one analysis, or the reason for skipping it. Figures are built but not rendered."""
    monkeypatch.setattr(drawing, "render", lambda *_: {})

    def run(name, model, images, **options):
        record = dgjax.analyze(model, images, out=tmp_path, only=name, **options)
        return (record["results"] | record["skipped"])[name]

    return run


def test_the_folder_holds_what_the_record_lists(full):
    record, out = full
    assert json.loads((out / "analysis.json").read_text()) | {"folder": str(out)} == record
    assert (record["format"], record["version"], record["seed"]) == ("dgjax.analysis", 1, 0)
    assert record["skipped"] == dict.fromkeys(["mapped", "removed"], "the model has no mapping network")
    names = [figure["name"] for figure in record["figures"]]
    assert set(names) == set(ANALYSES) - {"mapped", "removed"}
    files = {f"{name}.{kind}" for name in names for kind in ("png", "svg")}
    assert {path.name for path in out.iterdir()} == {"analysis.json", *files}


def test_whatever_uses_the_target_says_so(full):
    record, out = full
    for figure in record["figures"]:
        labelled = any(text.startswith("Uses the target (t)") for text in texts(out, figure["name"]))
        assert labelled == figure["uses_target"] == (figure["name"] != "source_distance")


def test_accuracy_and_confusion_count_the_planted_mistakes(full):
    results = full[0]["results"]
    classes = {"green": {"images": 25, "accuracy": 0.8}, "red": {"images": 15, "accuracy": 1}}
    assert results["class_accuracy"]["domains"]["t"] == {
        "images": 40,
        "accuracy": 35 / 40,
        "classes": classes,
    }
    cells = {(cell["true"], cell["predicted"]): cell["images"] for cell in results["confusion"]["cells"]}
    assert cells == {("green", "green"): 20, ("green", "red"): 5, ("red", "red"): 15}


def test_masking_the_domains_cue_closes_the_distances(full):
    results = full[0]["results"]
    (pair,), (target,) = results["source_distance"]["pairs"], results["target_distance"]["targets"]
    for entry in (pair, target):
        assert entry["baseline"]["pad"] == 2 and entry["model"]["pad"] < 1
    assert target["mixture"] == {"a": 0, "b": 1}  # b's blue is the nearer to t's
    assert results["tsne"]["model"]["within_class_share"] < results["tsne"]["baseline"]["within_class_share"]


def test_the_global_mask_drops_the_feature_that_the_head_ignores(full):
    results = full[0]["results"]
    assert results["masks"]["global_mask"] == {"ranked_on": ["a", "b"], "dropped": [2]}
    curve = results["masked_share"]["domains"]["a"]
    assert curve["accuracy"][:5] == [1] * 5 and curve["accuracy"][9] == 0.5
    assert curve["own_mask"] == pytest.approx({"share": 1 / 3, "accuracy": 1})


def test_the_target_does_not_steer_the_global_mask_or_the_source_distances(full, domains, numbers):
    # Its labels are swapped, so measured on it, red and green would be the least important.
    other = [*domains[:2], domain("t", 50, count=200, classes=CLASSES[::-1])]
    assert numbers("masks", masked(), other)["global_mask"]["dropped"] == [2]
    assert numbers("source_distance", masked(), other) == full[0]["results"]["source_distance"]


def test_a_given_baseline_is_compared_with_and_none_is_made_up(domains, numbers):
    (alone,) = numbers("source_distance", plain(), domains)["pairs"]
    (pair,) = numbers("source_distance", plain(), domains, baseline=masked())["pairs"]
    assert "baseline" not in alone
    assert pair["model"] == alone["model"] and pair["baseline"]["pad"] < 1


def test_copies_of_an_image_count_once_in_a_distance(domains, numbers):
    doubled = [images.take(np.tile(np.arange(40), 2)) for images in domains]
    assert numbers("source_distance", plain(), doubled)["pairs"][0]["model"]["test_images"] == 40
    pairs = [dataclasses.replace(images, groups=images.groups[np.arange(40) // 2]) for images in domains]
    assert numbers("source_distance", plain(), pairs)["pairs"][0]["model"]["test_images"] == 20


@pytest.mark.parametrize(
    ("name", "given", "count", "reason"),
    [
        ("masks", "abt", 40, "no mask"),
        ("tsne_target", "ab", 40, "every domain given is one of the model's sources"),
        ("source_distance", "at", 40, "2 or more of the model's sources (a, b), and has 1"),
        ("masked_share", "t", 40, "and has 0"),
        ("target_distance", "abt", 5, "8 distinct images of each domain, and t has 5"),
        ("tsne_target", "t", 5, "8 images, and has 5"),
    ],
)
def test_what_does_not_apply_is_skipped_with_the_reason(domains, numbers, name, given, count, reason):
    assert reason in numbers(name, plain(), [d for d in domains if d.name in given], images_per_domain=count)


def test_a_model_with_one_mask_for_all_images(domains, numbers):
    model = with_parts(plain(masks=(Mask(),)), mask0={"keep": np.zeros(3, np.float32)})
    assert numbers("masks", model, domains)["global_mask"] == {"dropped": [0, 1, 2]}
    assert "the same for every image" in numbers("tsne", model, domains)


def test_instance_masks_without_a_source_have_no_global_mask(domains, numbers):
    assert numbers("masks", masked(), domains[2])["global_mask"] is None


@pytest.mark.parametrize("members", [1, 2])
def test_the_change_by_the_mapper_is_on_the_scale_of_pixels(domains, numbers, members):
    model = mapping()
    if members > 1:
        params, stats = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), (model.params, model.stats))
        head = {"head": {"kernel": np.vstack([HEAD, HEAD])}}
        model = Model(dataclasses.replace(model.spec, members=2), params | head, stats)
    found = numbers("mapped", model, domains)["domains"]
    assert found["a"] == pytest.approx({"images": 32, "mean_change": 0.1 / 3, "out_of_range": 0}, abs=1e-6)
    assert found["t"]["out_of_range"] == pytest.approx(1 / 3)  # its blue starts above 0.9


def test_fresh_classifiers_show_whether_the_mapper_removes_the_domain(domains, numbers, monkeypatch):
    kept = numbers("removed", mapping(), domains)
    assert kept["input"]["the domain"] == kept["mapped"]["the domain"] == 1
    monkeypatch.setattr(Model, "mapped", lambda _, image: image * np.float32([1, 1, 0]))  # it removes blue
    jax.clear_caches()
    gone = numbers("removed", mapping(), domains)["mapped"]
    assert gone["the domain"] < 0.75 and gone["classes of the other sources"] == 1
    jax.clear_caches()


def test_da_erm_takes_a_targets_context_from_its_images(domains, numbers, tmp_path):
    # A context with much blue votes for red, whatever the image. The sources' stored contexts have none.
    model, same = plain(context="colour"), {"kernel": np.eye(3, dtype=np.float32)}
    kernel = np.vstack([HEAD, [[0, 0], [0, 0], [0, 50]]]).astype(np.float32)
    model = with_parts(
        model,
        head={"neck": same, "mlp": {"dense0": {"kernel": kernel}}},
        context=model.params["encoder"],
        context_head={"projection": same, "prototypes": np.zeros((2, 3), np.float32)},
    )
    curves = numbers("masked_share", model, domains)["domains"]
    assert (curves["b"]["accuracy"][3], curves["t"]["accuracy"][3]) == (1, 15 / 40)
    recorded = json.loads((tmp_path / "analysis.json").read_text())["domains"]
    assert [name for name, facts in recorded.items() if "context" in facts] == ["t"]


def test_within_class_variance_by_hand():
    points, classes = np.array([[0.0, 0], [2, 0], [10, 0], [10, 4], [7, 7]]), np.array(list("aabbc"))
    assert tsne.within_class_variance(points, classes) == (2 / 2 + 8 / 2) / 2
    assert within_class_share(np.array([[0.0], [2], [4], [6]]), classes[:4]) == pytest.approx(2 / (20 / 3))
    noise = np.random.default_rng(0).normal(size=(400, 20))
    assert within_class_share(noise, np.arange(400) // 2) == pytest.approx(1, abs=0.05)


def test_names_stay_text_and_many_classes_stay_few(tmp_path):
    odd = ("$\\oops^$", "<b>&_x")
    classes = (*odd, *(f"class {i}" for i in range(343)))
    labels = np.r_[np.arange(345), [0, 1] * 5]
    images = dataclasses.replace(domain("_t", 9, count=355), classes=classes, labels=labels)
    record = dgjax.analyze(
        masked(classes=classes), images, out=tmp_path, only="class_accuracy,confusion,masks"
    )
    assert len(record["results"]["class_accuracy"]["domains"]["_t"]["classes"]) == 345
    for name in record["results"]:
        shown = set(texts(tmp_path, name)) & set(classes)
        assert set(odd) <= shown and len(shown) <= 25


def test_a_second_run_adds_to_the_same_analysis_and_replaces_another(domains, tmp_path):
    def run(only, seed):
        record = dgjax.analyze(plain(), domains, out=tmp_path, only=only, seed=seed, images_per_domain=10)
        assert record["domains"]["t"].items() >= {"role": "target", "images": 10, "of": 40}.items()
        return list(record["results"]), sorted(path.stem for path in tmp_path.glob("*.png"))

    (tmp_path / "mine.png").touch()
    run("confusion", 0)
    assert run("masks", 0) == (["confusion"], ["confusion", "mine"])
    assert run("masks", 1) == ([], ["mine"])


def test_a_file_that_is_not_ours_is_left_alone(domains, tmp_path):
    (tmp_path / "analysis.json").write_text("{}")
    with pytest.raises(StorageError, match="not a dgjax analysis"):
        dgjax.analyze(plain(), domains, out=tmp_path)
    assert (tmp_path / "analysis.json").read_text() == "{}"


def test_a_figure_of_the_users_is_replaced_only_on_request(domains, tmp_path):
    (tmp_path / "confusion.png").write_text("mine")
    with pytest.raises(StorageError, match="--overwrite"):
        dgjax.analyze(plain(), domains, out=tmp_path, only="confusion")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    dgjax.analyze(plain(), domains, out=tmp_path, only="confusion", overwrite=True)
    assert (tmp_path / "confusion.png").read_bytes().startswith(b"\x89PNG")


def test_nothing_is_written_into_a_models_folder(domains, tmp_path):
    for name in ("model", "other"):
        dgjax.save(plain(), tmp_path / name)
    (tmp_path / "link").symlink_to(tmp_path / "model")
    before = sorted(tmp_path.rglob("*"))
    for out in ("model", "model/figures", "link/figures", "other"):
        with pytest.raises(ConfigError, match="in a model's folder"):
            dgjax.analyze(dgjax.load(tmp_path / "model"), domains, out=tmp_path / out, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_mistakes_are_refused_before_anything_is_written(domains, tmp_path):
    model = plain()
    stranger = Model(dataclasses.replace(model.spec, sources=("a", "t")), model.params, {})
    for error, message, images, options in [
        (ConfigError, "Did you mean 'tsne'", domains, dict(only="t-sne")),
        (ConfigError, "whole number above 0", domains, dict(images_per_domain=0)),
        (ConfigError, "seed must be", domains, dict(seed=-1)),
        (ConfigError, "trained on a, t", domains, dict(baseline=stranger)),
        (ConfigError, "dgjax.load", domains, dict(baseline="folder")),
        (ConfigError, "Pass out=", domains, dict(out=None)),
        (DataError, "one name", domains * 2, {}),
        (DataError, "none is empty", [domains[0].take([])], {}),
        (DataError, "no class .cat., .dog.", domain("t", 0, classes=("cat", "dog")), {}),
    ]:
        with pytest.raises(error, match=message):
            dgjax.analyze(model, images, **dict(out=tmp_path) | options)
    assert not list(tmp_path.iterdir())


def test_the_command_on_a_path_agrees_with_python_on_split_data(domains, tmp_path, capsys):
    for images in domains:
        for i, label in enumerate(images.labels):
            (folder := tmp_path / "data" / images.name / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            (folder / f"{i}.png").write_bytes(images.read(i))
    dgjax.save(plain(), tmp_path / "model")
    command = [
        "analyze",
        f"--model={tmp_path / 'model'}",
        "--only=confusion,mapped",
        "--images-per-domain=20",
    ]
    assert main([*command, str(tmp_path / "data")]) == 0
    assert "skipped: the model has no mapping network" in capsys.readouterr().out
    data, model = dgjax.load_data(tmp_path / "data", target="t"), dgjax.load(tmp_path / "model")
    dgjax.analyze(model, data, out=tmp_path / "again", only=["mapped", "confusion"], images_per_domain=20)
    for name in ("analysis.json", "confusion.svg"):
        assert (tmp_path / "again" / name).read_text() == (tmp_path / "model-analysis" / name).read_text()
    assert main([*command, "--json", str(tmp_path / "data" / "a")]) == 0
    assert [figure["uses_target"] for figure in json.loads(capsys.readouterr().out)["figures"]] == [False]
    assert main([*command, "--images-per-domain=many", "demo"]) == 2
