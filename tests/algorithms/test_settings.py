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
from tests.experiments.records import command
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
        (ERM(**QUICK, warmup_steps=21), "warmup_steps of 21 is above its 20 steps"),
        (DISPEL(base=SWAD(base=ERM(**QUICK, warmup_steps=21)), generator="tiny"), "warmup_steps of 21"),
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
        (dict(learning_rate=1), "Did you mean 'lr'"),
        (dict(replica=2**32), "replica must be from 0 to 4294967295"),
        (dict(replica=10**400), "from 0 to"),
        (dict(warmup_steps=2**31), "at most 2147483647"),
        (dict(taux=1), "Did you mean 'tau'"),
        (dict(base="erm"), "of type Algorithm"),
    ],
)
def test_refused_on_construction(settings, message):
    with pytest.raises(ConfigError, match=message):
        DISPEL(**settings)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("base.backbone=resnet81", "Did you mean 'resnet18'"),
        ("generator=smal", "Did you mean 'small'"),
        ("base.warmup_steps=301", "warmup_steps of 301 is above its 300 steps"),
        ("base.learning_rate=1", "Did you mean 'lr'"),
    ],
)
def test_print_config_refuses_what_training_would(flag, message, capsys):
    flags = "--config=configs/demo.py", "--print-config", f"--config.algorithm.{flag}"
    assert message in command(capsys, *flags, status=2)


def test_the_card_does_not_claim_a_precision_that_nothing_ran_in(data, tmp_path, capsys):
    model = dgjax.fit(ERM(**QUICK | dict(steps=1), frozen_blocks=1, precision="bfloat16"), data, tmp_path)
    assert model.card["hardware"]["precision"] == "float32"
    assert "precision=bfloat16 does nothing" in capsys.readouterr().err


def test_an_algorithm_is_a_frozen_value():
    assert {ERM(lr=1, steps=1e3), ERM(lr=1.0, steps=1000)} == {ERM(lr=1.0, steps=1000)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        ERM().lr = 1
