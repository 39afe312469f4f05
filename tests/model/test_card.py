import re

import jax
import numpy as np

import dgjax
from dgjax.algorithms import Recipe
from dgjax.model.card import markdown
from dgjax.training.folder import cards
from tests.support import Tiny


def test_the_recipes_card_names_the_weights_that_it_kept_and_no_range(data, tmp_path, monkeypatch):
    variables = Tiny().init(jax.random.key(0), np.zeros((1, 12, 12, 3), "f"), False)
    dgjax.register_backbone("blind", Tiny, weights=jax.tree.map(np.zeros_like, variables))
    dgjax.register_backbone("seeing", Tiny, weights=variables)
    named = []
    monkeypatch.setattr(cards, "_named", lambda source: named.append(source) or source)
    model = dgjax.fit(
        Recipe(backbone="blind,seeing", grey=False, decays=(1.0,), fine_tune=False), data, tmp_path
    )
    assert model.spec.backbone == "seeing"
    assert model.card["pretrained"] == named
    assert len(named) == 1

    intervals = re.findall(r"(\w+) \d+% \(\d+% to \d+%, 30 images\)|\d+% to \d+%", markdown(model.card))
    assert intervals == ["a", "b", "c"]
