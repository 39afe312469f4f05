"""What is stored is reused exactly when it is the same thing."""

import sys
import types

import jax
import numpy as np
import pytest

import dgjax
from dgjax.algorithms import DISPEL, ERM, LRDG, SMA, Probe
from dgjax.inference import features
from dgjax.nets import backbones
from dgjax.training.keys.graph import describe, stage_of
from tests.support import QUICK, python

MINE = """
import argparse, functools
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
import dgjax, helpers
from dgjax.algorithms import ERM

SCALE, BY_CLASS, FLAGS = 2.0, np.ones(3), argparse.Namespace(power=2)
RAMP = optax.linear_schedule(0, 1, 100)

@jax.custom_vjp
def reverse(x):
    return x
reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))

@jax.jit
def penalty(x, floor=0.5):
    return sum(each for each in [x * SCALE, floor]) ** FLAGS.power

def times(factor):
    return lambda x: factor * x
triple = times(3)

class Mixin:
    @property
    def bonus(self):
        return 7

class Mine(Mixin, ERM):
    margin = 0.25

    def loss(self, net, batch, now):
        # a comment
        loss = super().loss(net, batch, now)
        assert self.name in {"erm", "mine", "other"} and self.lr
        extra = penalty(reverse(loss.value)) + helpers.shift() + BY_CLASS.sum(axis=0) * RAMP(now.step)
        return loss._replace(value=triple(extra) + self.margin + self.bonus)

class Block(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Dense(self.width)(x))

class Net(nn.Module):
    gain: float

    @nn.compact
    def __call__(self, x, train):
        return self.gain * Block()(x.mean((1, 2)))

dgjax.register_backbone("mine", lambda: Net(gain=1.0))
"""
HELPERS = "def shift(): return 11"
CLEAR_CACHES = jax.clear_caches


@pytest.fixture
def written(monkeypatch):
    """Runs the code above after an edit, with no file, as a notebook does."""
    monkeypatch.setattr(backbones, "_registered", dict(backbones._registered))

    def run(old="", new="", module="notebook"):
        assert old in MINE + HELPERS
        monkeypatch.setitem(sys.modules, "helpers", helpers := types.ModuleType("helpers"))
        exec(HELPERS.replace(old, new), vars(helpers))
        monkeypatch.setitem(sys.modules, module, notebook := types.ModuleType(module))
        exec(MINE.replace(old, new), vars(notebook))
        return notebook.Mine

    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # or every later test would compile again
    return run


def test_every_edit_that_can_change_a_loss_changes_the_key(written, data):
    edits = [
        ("", ""),
        ("triple(extra) +", "triple(extra) -"),
        ("= 2.0,", "= 2.5,"),
        ("np.ones(3)", "np.zeros(3)"),
        ("power=2", "power=3"),
        ("1, 100)", "1, 200)"),
        ("(-g,)", "(g,)"),
        ("floor=0.5", "floor=0.6"),
        ("each for each", "-each for each"),
        ("times(3)", "times(4)"),
        ("return 7", "return 8"),
        ("0.25", "0.5"),
        ("axis=0", "keepdims=0"),
        ("return 11", "return 12"),
    ]
    for wrap in (lambda each: each, lambda each: SMA(base=each, start=2)):
        found = [stage_of(wrap(written(*edit)(**QUICK)), data, "x").key for edit in edits]
        assert len({*found, stage_of(wrap(ERM(**QUICK)), data, "x").key}) == len(edits) + 1


def test_edits_that_cannot_change_a_result_keep_the_key(written, data):
    def key(*edit):
        return stage_of(written(*edit)(**QUICK | dict(backbone="mine")), data, "x").key

    same = [
        key("# a comment", "\n        # another"),
        key("\nclass Mixin", "\ndef unused(): pass\n\n\nclass Mixin"),
        key("", "", "another_file"),
    ]
    assert set(same) == {key()}


def test_a_key_is_the_same_in_another_process(written, data, folder):
    first = f"""
import sys, types
sys.modules["helpers"] = types.ModuleType("helpers")
exec({HELPERS!r}, vars(sys.modules["helpers"]))"""
    last = f"""
from dgjax.training.keys.graph import stage_of
data = dgjax.load_data({str(folder)!r}, target="d", image_size=12)
print(stage_of(Mine(backbone="mine"), data, "x").key)"""
    other = python("-c", first + MINE + last, PYTHONHASHSEED="1")
    assert other.stdout.strip() == stage_of(written()(backbone="mine"), data, "x").key, other.stderr


def test_an_edited_backbone_changes_the_key_of_all_that_use_it(written, data):
    users = [ERM(backbone="mine"), DISPEL(base=ERM(**QUICK), generator="mine")]
    edits = [("", ""), ("nn.relu", "nn.tanh"), ("gain=1.0", "gain=2.0"), ("int = 8", "int = 9")]
    found = {stage_of(each, data, "x").key for edit in edits if written(*edit) for each in users}
    assert len(found) == len(users) * len(edits)


def test_an_edited_backbone_with_the_same_weights_gets_features_of_its_own(written, data, tmp_path):
    written()
    model = dgjax.fit(Probe(backbone="mine", steps=1, batch_size=8), data, tmp_path)
    before = features.features(model, "encoder", 1, data.targets)
    written("gain=1.0", "gain=2.0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "clear_caches", CLEAR_CACHES)
        after = features.features(model, "encoder", 1, data.targets)
    for digest in data.target.digests.tolist():
        assert before[digest].any()
        np.testing.assert_allclose(after[digest], 2 * before[digest], rtol=1e-6)


def test_a_later_setting_counts_only_away_from_its_default(data):
    usual, quick = (LRDG(**QUICK, depth=1, mapper_rate=rate) for rate in (1, 2))
    assert "mapper_rate" not in describe(usual, for_key=True) and describe(usual)["mapper_rate"] == 1
    assert stage_of(usual, data, "x").key != stage_of(quick, data, "x").key
