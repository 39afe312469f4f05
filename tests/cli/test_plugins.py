"""A user's own files: plugins, the modules beside a config, and a backbone's weights."""

import json
import shlex

import jax
import numpy as np
import pytest

import dgjax
from dgjax import algorithms
from dgjax.algorithms import ERM
from dgjax.errors import WeightsError
from dgjax.main import VERBS, parse
from dgjax.training.keys.graph import stage_of
from tests.experiments.records import command
from tests.support import QUICK, ROOT, Tiny

CONFIG = ROOT / "tests" / "experiments" / "tiny_config.py"
PLUGIN = """
from dgjax import algorithms
from dgjax.algorithms import ERM, OneOf
from beside_the_plugin import START

@algorithms.register
class Mine(ERM):
    name = "mine"
    search = {%r: OneOf((2.0,))}
    strength: float = START
    margin: float = 0.0
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(algorithms, "_registered", {})
    (tmp_path / "beside_the_plugin.py").write_text("START = 0.5")
    (tmp_path / "mine.py").write_text(PLUGIN % "strength")
    return tmp_path / "mine.py"


@pytest.mark.parametrize("verb", VERBS)
def test_every_verb_takes_a_plugin(verb, capsys):
    with pytest.raises(SystemExit):
        parse([verb, "--help"])
    assert "--plugin" in capsys.readouterr().out


def test_a_new_method_is_searched_under_a_config_that_never_heard_of_it(plugin, folder, tmp_path, capsys):
    flags = [f"--plugin={plugin}", f"--config={CONFIG}", f"--config.data.root={folder}", "--search=2"]
    flags += ["--algorithms=mine", "--targets=d", "--seeds=0", f"--workdir={tmp_path}"]
    plan = command(capsys, "sweep", *flags, "--dry-run")
    assert "mine: the search draws strength, and leaves fixed margin." in plan
    (entry,) = json.loads(command(capsys, "sweep", *flags, "--json"))["report"]
    (chosen,) = entry["chosen"]
    algorithms._registered.clear()
    again = json.loads(command(capsys, *shlex.split(chosen["command"])[1:], "--json"))
    assert (chosen["candidates"], again["model"]) == (2, chosen["model"])
    plugin.write_text(PLUGIN % "strenght")
    assert "strenght" in command(capsys, "sweep", *flags, status=2)


def test_a_config_imports_what_lies_beside_it(tmp_path, capsys):
    (tmp_path / "beside_the_config.py").write_text("SEED = 7")
    (tmp_path / "config.py").write_text(
        "def get_config():\n    from beside_the_config import SEED\n"
        "    return dict(seed=SEED, data=dict(name='demo'), algorithm=dict(name='erm'))"
    )
    assert json.loads(command(capsys, f"--config={tmp_path / 'config.py'}", "--print-config"))["seed"] == 7


def test_a_registered_backbone_starts_from_its_own_weights(data, tmp_path):
    erm, keys = ERM(**QUICK | dict(backbone="pretrained", steps=1, lr=1e-9)), set()
    for seed in (0, 1):
        variables = Tiny().init(jax.random.key(seed), np.zeros((1, 12, 12, 3), "f"), False)
        dgjax.register_backbone("pretrained", Tiny, weights=variables)
        keys.add(stage_of(erm, data, tmp_path).key)
    trained = dgjax.fit(erm, data, tmp_path).params["encoder"]["network"]["module"]
    np.testing.assert_allclose(trained["conv"]["kernel"], variables["params"]["conv"]["kernel"], atol=1e-6)
    assert len(keys) == 2
    dgjax.register_backbone("pretrained", Tiny, weights=lambda: {"params": variables["params"]})
    with pytest.raises(WeightsError, match="batch_stats/norm/mean"):
        dgjax.fit(erm, data, tmp_path)
