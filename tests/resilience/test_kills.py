import pytest

from tests.resilience import kills


@pytest.mark.full
def test_killed_runs_end_bit_identical(folder, tmp_path):
    """`python -m tests.resilience.kills` does the same with 50 kills, and kills sweeps too."""
    assert kills.check(folder, tmp_path, kills=4, per_run=2, seed=0, names=("dispel", "lrdg")).total() >= 4
