import dataclasses

import pytest

import dgjax
from dgjax import algorithms, presets
from dgjax.algorithms import CORAL, DAERM, DISPEL, ERM, LRDG, MIRO, SMA, SWAD, DomainSpecific
from dgjax.algorithms.core.interface import Task, setting_types
from dgjax.config import Text, load_config
from dgjax.errors import ConfigError
from tests.support import QUICK, ROOT

CONFIGS = sorted(path.name for path in (ROOT / "configs").glob("*.py"))
TASK = Task(("x", "y"), ("a", "b", "c"), (1840, 2107, 1499), 224)


def built(choice, **overrides):
    texts = {f"algorithm.{name.replace('__', '.')}": Text(value) for name, value in overrides.items()}
    return load_config(f"configs/{choice}", texts).algorithm()


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("preset", ["", "cpu,"])
def test_every_config_takes_every_algorithm(config, preset):
    for name in algorithms.CLASSES:
        assert load_config(f"configs/{config}:{preset}algorithm={name}").algorithm().name == name


def test_dispel_takes_the_rate_of_its_base_and_backbone_or_else_of_the_nearest_erm():
    rates = {("erm", "resnet50"): 1.0, ("erm", "resnet18"): 2.0, ("dann", "resnet50"): 3.0}
    get_config = presets.dispel_paper("pacs", "sketch", rates)
    texts = ["", "backbone=resnet18", "base=dann", "base=dann,backbone=resnet18", "backbone=alexnet"]
    assert [get_config(text).algorithm.lr for text in texts] == [1, 2, 3, 2, 1]


def test_lrdgs_config_is_its_defaults():
    assert load_config("configs/lrdg_pacs.py").algorithm() == LRDG()


def test_overrides_reach_inner_algorithms_and_keep_their_types():
    dispel = built("dispel_pacs.py:cpu,base=coral", tau="1", base__steps="1e2", freeze_generator="false")
    assert isinstance(dispel, DISPEL) and isinstance(dispel.base, CORAL)
    assert (dispel.tau, dispel.base.steps, dispel.freeze_generator) == (1.0, 100, False)
    swad = built("folder.py:cpu,algorithm=swad", steps="7", tolerance="0.2")
    assert isinstance(swad, SWAD) and (swad.base.steps, swad.tolerance) == (7, 0.2)
    assert built("demo.py:algorithm=global_mask", shares="0,0.5").shares == (0.0, 0.5)
    stage1 = built("lrdg_pacs.py:backbone=resnet50", specific__epochs="3").parents(TASK)["specific to a"]
    assert stage1 == DomainSpecific(backbone="resnet50", epochs=3, domain="a")


@pytest.mark.parametrize("preset", ["", "cpu,", "short,"])
@pytest.mark.parametrize(("name", "role"), [("lrdg", "specific to a"), ("da_erm", "embedder")])
def test_the_network_reaches_a_first_stage(preset, name, role):
    given = dict(weights="some/weights", remat="true", precision="float32")
    first = built(f"lrdg_pacs.py:{preset}algorithm={name},backbone=alexnet", **given).parents(TASK)[role]
    assert (first.backbone, first.weights) == ("alexnet", "some/weights")
    assert (first.remat, first.precision) == (True, "float32")


def test_a_first_stage_keeps_what_it_was_given():
    lrdg = built("lrdg_pacs.py", weights="some/weights", specific__weights="none")
    assert lrdg.parents(TASK)["specific to a"].weights == "none"
    assert DAERM(weights="a/b", embedder=algorithms.DomainEmbedder(backbone="small")).parents(TASK)[
        "embedder"
    ] == algorithms.DomainEmbedder(backbone="small")


def fed(algorithm):
    """The plan, without what a step costs."""
    return dataclasses.replace(algorithm.plan(TASK), passes=1.0)


@pytest.mark.parametrize("config", ["lrdg_pacs.py:cpu", "lrdg_pacs.py:short", "folder.py:cpu", "demo.py:"])
def test_erm_and_lrdg_differ_in_no_shared_setting(config):
    erm, lrdg = (built(f"{config},algorithm={name}") for name in ("erm", "lrdg"))
    assert fed(erm) == fed(lrdg)
    differing = {name for name in setting_types(ERM) if getattr(erm, name) != getattr(lrdg, name)}
    assert differing == {"epochs"}  # which neither uses


def test_the_full_size_control_makes_lrdgs_updates():
    erm, lrdg = built("lrdg_pacs.py:algorithm=erm"), built("lrdg_pacs.py")
    assert fed(erm) == fed(lrdg) and erm.plan(TASK).steps == 178_800
    assert erm.lr / 3 == pytest.approx(lrdg.lr)  # for the gradient of each source's loss
    assert erm.lr * erm.weight_decay == pytest.approx(lrdg.lr * lrdg.weight_decay)


@pytest.mark.parametrize("config", ["dispel_pacs.py", "lrdg_pacs.py"])
def test_baselines_keep_the_settings_that_they_need(config):
    erm, dann = (built(f"{config}:algorithm={name},backbone=resnet50") for name in ("erm", "cdann"))
    assert (dann.beta1, dann.discriminator_lr, dann.plan(TASK).steps) == (
        0.9,
        erm.lr,
        2 * erm.plan(TASK).steps,
    )
    miro = built(f"{config}:algorithm=dispel,base=miro,backbone=resnet50").base
    assert miro == MIRO(penalty_weight=miro.penalty_weight) != MIRO()


def test_two_presets_are_refused():
    with pytest.raises(ConfigError, match="two presets"):
        load_config("configs/lrdg_pacs.py:short,cpu")


@pytest.mark.parametrize("preset", ["dispel_pacs.py:cpu", "lrdg_pacs.py:short", "demo.py:"])
def test_a_preset_normalises_every_method_as_it_does_erm(preset):
    erm = built(f"{preset},algorithm=erm")
    for name in algorithms.CLASSES:
        method = built(f"{preset},algorithm={name}")
        if isinstance(method, algorithms.Supervised):
            assert method.batch_norm == erm.batch_norm, name
            assert not getattr(method, "domain_statistics", False), name


@pytest.mark.parametrize("config", ["dispel_pacs.py:cpu", "dispel_pacs.py:", "lrdg_pacs.py:", "folder.py:"])
@pytest.mark.parametrize(("length", "steps"), [("steps", 3), ("epochs", 3 * (1499 // 100))])
def test_any_method_takes_a_length_in_steps_or_epochs(config, length, steps):
    for name in algorithms.CLASSES:
        if algorithms.get(name).fine_tunes and name not in ("dispel", "global_mask", "refit"):
            method = built(f"{config},algorithm={name},backbone=resnet18", batch_size="100", **{length: "3"})
            method.check(TASK)
            assert getattr(method, "base", method).plan(TASK).steps == steps, name


def test_a_flag_does_not_swap_the_algorithm():
    with pytest.raises(ConfigError, match=r"recipe setting 'lr'.*algorithm=probe"):
        built("folder.py", lr="0.1")


def test_a_registered_wrapper_takes_a_base(monkeypatch):
    monkeypatch.setattr(algorithms, "_registered", {})
    algorithms.register(type("Mine", (SMA,), {"name": "mine"}))
    mine = built("folder.py:cpu,algorithm=mine,base=coral", steps="7")
    assert (mine.name, mine.base.name, mine.base.steps) == ("mine", "coral", 7)


def test_a_saved_base_brings_its_split_unless_a_flag_says_otherwise(folder, tmp_path):
    data = dgjax.load_data(folder, target="d", image_size=12, seed=3, protocol="deepdg")
    base = {"algorithm.base": dgjax.fit(ERM(**QUICK | dict(steps=1)), data, tmp_path).path}
    flags = base | {"data.root": str(folder), "data.target": "d"}
    config = load_config("configs/folder.py:cpu,algorithm=refit", flags)
    assert config.data().sources.fingerprint == data.sources.fingerprint
    assert load_config("configs/folder.py:cpu,algorithm=refit", flags | {"seed": 1}).seed == 1
