import pytest

import dgjax
from dgjax.algorithms import ERM
from tests.support import QUICK


@pytest.fixture(scope="session")
def erm(data, tmp_path_factory):
    return dgjax.fit(ERM(**QUICK, batch_norm="train"), data, tmp_path_factory.mktemp("site"))
