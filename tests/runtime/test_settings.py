import pathlib
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import Field

from dgjax.algorithms import ERM, Probe
from dgjax.errors import ConfigError
from dgjax.runtime.settings import Count, Descriptions, Fraction, Positive, WeightsSource, Whole, check
from tests.support import python


@pytest.mark.parametrize(
    ("kind", "given", "stored"),
    [
        (Count, 1e4, 10000),
        (Count, np.int64(3), 3),
        (Positive, 1, 1.0),
        (Positive, np.float32(0.5), 0.5),
        (Whole | Fraction, 1e2, 100),
        (Whole | Fraction, 0.0, 0),
        (Whole | Fraction, 0.1, 0.1),
        (Count | None, None, None),
        (tuple[Positive, ...], [1, 2.5], (1.0, 2.5)),
        (tuple[Count, ...], 3, (3,)),
        (list[int], [1, 2], [1, 2]),
        (WeightsSource, pathlib.Path("w.pth"), "w.pth"),
        (WeightsSource, "caf\udce9.pth", "caf\udce9.pth"),
        (Descriptions, {"dog": "a puppy", 1: ["a", "b"]}, (("1", "a", "b"), ("dog", "a puppy"))),
        (Probe | None, Probe(), Probe()),
    ],
)
def test_equal_settings_are_stored_alike(kind, given, stored):
    assert repr(check("x", given, kind)) == repr(stored)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (Count, True, "x must be a whole number, not True."),
        (Count, "3", "x must be a whole number, not '3'."),
        (Count, 1.5, "x must be a whole number, not 1.5."),
        (Count, 0, "x must be at least 1, not 0."),
        (Count, 2**31, "x must be at most 2147483647"),
        (float, True, "x must be a finite number, not True."),
        (float, 10**400, "x must be a finite number"),
        (Positive, float("nan"), "x must be a finite number, not nan."),
        (Positive, float("inf"), "x must be a finite number, not inf."),
        (bool, 1, "x must be true or false, not 1."),
        (str, 3, "x must be text, not 3."),
        (tuple[Positive, ...], [1, -2], "x must be above 0, not -2."),
        (tuple[Positive, ...], -2, "x must be above 0, not -2."),
        (Descriptions, {"dog": []}, "x must be a text for each class"),
        (Probe | None, ERM(), "x must be of type Probe, not ERM("),
        (Literal["adam", "sgd"], "adan", "Unknown x 'adan'. Did you mean 'adam'?"),
        (Annotated[int, Field(gt=2)], 1, "x must be greater than 2, not 1."),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_says_what_is_allowed(kind, given, message):
    with pytest.raises(ConfigError) as refusal:
        check("x", given, kind)
    assert str(refusal.value).startswith(message)


def test_help_loads_no_heavy_library():
    done = python("-X", "importtime", "-m", "dgjax.main", "--help")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "dgjax.runtime.settings" in loaded and not loaded & {"pydantic", "jax", "numpy"}
