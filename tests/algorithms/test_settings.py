"""Settings that cannot work are refused before anything trains."""

import dataclasses

import pytest

import dgjax
from dgjax import algorithms
from dgjax.algorithms import (
    CORAL,
    DISPEL,
    ERM,
    IRM,
    LRDG,
    MIRO,
    SMA,
    SWAD,
    DomainSpecific,
    EoA,
    Fishr,
    MixStyle,
)
from dgjax.errors import ConfigError
from tests.support import QUICK

NEED_DOMAINS = "lrdg irm group_dro mixup mldg coral mmd dann cdann da_erm fishr vrex".split()  # noqa: SIM905


@pytest.mark.parametrize("name", NEED_DOMAINS)
def test_one_source_is_too_few(name, folder, tmp_path):
    data = dgjax.load_data(folder, sources="a", image_size=12)
    with pytest.raises(ConfigError, match="at least two labelled source domains"):
        dgjax.fit(DISPEL(base=algorithms.get(name)(**QUICK), generator="tiny"), data, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (CORAL(**QUICK | dict(batch_size=1)), "at least 2, for a covariance"),
        (SWAD(base=IRM(**QUICK | dict(batch_size=1))), "at least 2"),
        (Fishr(**QUICK | dict(batch_size=1)), "at least 2"),
        (ERM(), "at least 32 pixels for resnet50"),
        (ERM(backbone="resnet81"), "Did you mean 'resnet18'"),
        (ERM(**QUICK, frozen_blocks=2), "cannot freeze 2 blocks"),
        (MIRO(**QUICK), "convolutional maps"),
        (MixStyle(backbone="small", stages=3), "at most 2 stages"),
        (SMA(base=algorithms.ERMPlusPlus(**QUICK)), "averages its weights already"),
        (EoA(base=DISPEL(base=ERM(**QUICK))), "no mask"),
        (LRDG(**QUICK, depth=1, specific=DomainSpecific(backbone="small")), "cannot use small"),
        (LRDG(backbone="small", depth=1, reconstruction="perceptual"), "pretrained weights"),
        (ERM, "such as ERM"),
    ],
)
def test_refused_with_the_data(algorithm, message, data, tmp_path):
    with pytest.raises(ConfigError, match=message):
        dgjax.fit(algorithm, data, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(tau=0), "tau must be above 0"),
        (dict(tau=float("nan")), "finite number"),
        (dict(steps=2.5), "whole number"),
        (dict(steps=True), "whole number"),
        (dict(target="sof"), "Did you mean 'soft'"),
        (dict(taux=1), "Did you mean 'tau'"),
        (dict(base="erm"), "of type Algorithm"),
    ],
)
def test_refused_on_construction(settings, message):
    with pytest.raises(ConfigError, match=message):
        DISPEL(**settings)


def test_an_algorithm_is_a_frozen_value():
    assert {ERM(lr=1, steps=1e3), ERM(lr=1.0, steps=1000)} == {ERM(lr=1.0, steps=1000)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        ERM().lr = 1
