"""A setting means the same as a flag and in Python."""

import typing

import pytest

from dgjax import algorithms
from dgjax.algorithms import LowRank, Probe, Recipe
from dgjax.algorithms.core.interface import Algorithm, Task, setting_types
from dgjax.config import Text, load_config
from dgjax.config.resolve import build

TASK = Task(("x", "y"), ("a", "b", "c"), (1840, 2107, 1499), 224)
CLASSES = [getattr(algorithms, name) for name in algorithms.MODULES]
CLASSES = [
    cls for cls in CLASSES if isinstance(cls, type) and issubclass(cls, Algorithm) and hasattr(cls, "name")
]


def values_of(kind):
    """Every value of a type that has only a few."""
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if kind in (bool, type(None)):
        return [True, False] if kind is bool else [None]
    if typing.get_origin(kind) is tuple:
        return [tuple(each) for each in [values_of(typing.get_args(kind)[0])[:2]] if each]
    return [value for part in typing.get_args(kind) for value in values_of(part)]


def spellings(value):
    if isinstance(value, tuple):
        return [",".join(map(str, value)), repr(value)] if value else ["()"]
    return [str(value), str(value).lower()] if value is None or isinstance(value, bool) else [str(value)]


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.name)
def test_every_setting_takes_its_default_and_each_of_its_choices_as_a_flag(cls):
    for name, kind in setting_types(cls).items():
        default = getattr(cls, name)
        for value in [*values_of(kind), *([] if isinstance(default, Algorithm) else [default])]:
            for text in spellings(value):
                assert build({name: Text(text)}, cls) == cls(**{name: value}), f"{name}={text}"


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [("low_rank", "low_rank", LowRank()), ("low_rank", "off", None), ("augmentations", "stain", ("stain",))],
)
def test_the_recipes_documented_words(name, text, value):
    assert getattr(build({name: Text(text)}, Recipe), name) == value


@pytest.mark.parametrize("config", ["lrdg_pacs.py:", "lrdg_pacs.py:cpu", "lrdg_pacs.py:short", "demo.py:"])
def test_lrdgs_uncertainty_reaches_both_stages(config):
    flag = {"algorithm.uncertainty": Text("least_likely")}
    lrdg = load_config(f"configs/{config},algorithm=lrdg", flag).algorithm()
    assert lrdg.parents(TASK)["specific to a"].uncertainty == "least_likely"


@pytest.mark.parametrize("config", ["lrdg_pacs.py:", "lrdg_pacs.py:backbone=resnet50", "lrdg_pacs.py:cpu"])
@pytest.mark.parametrize("name", ["lrdg", "da_erm", "match_dg", "meta_reg", "stylized"])
def test_what_reaches_an_earlier_stage_in_python_reaches_it_under_a_config(config, name):
    """A config names the earlier stage, to shorten it. That must not cut it off from the method's flags."""
    cls = algorithms.get(name)
    others = {"backbone": ["alexnet"], "weights": ["some/weights"], "head": [Probe()]}
    for setting, kind in setting_types(cls).items():
        for value in others.get(setting) or set(values_of(kind)) - {getattr(cls, setting), None}:
            before, after = (each.parents(TASK) for each in (cls(), cls(**{setting: value})))
            configured = load_config(f"configs/{config},algorithm={name}", {f"algorithm.{setting}": value})
            for role, stage in configured.algorithm().parents(TASK).items():
                follows = getattr(before.get(role), setting, None) != getattr(after.get(role), setting, None)
                if follows and isinstance(stage, Algorithm):
                    assert getattr(stage, setting) == value, f"{setting} of {role}"
