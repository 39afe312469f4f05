import os
from functools import partial

from benchmarks.__main__ import lines
from benchmarks.measure import Row, measure
from benchmarks.rows import feeding
from tests import support  # noqa: F401 (it registers the tiny backbone)


def test_ratios_are_of_medians_and_above_one_when_dgjax_is_faster():
    ours = {"warm_up_seconds": [9], "seconds": [1, 2, 5], "peak_bytes": 1e9}
    theirs = {"warm_up_seconds": [], "seconds": [4, 5, 10], "peak_bytes": 2e9}
    assert lines("work", {"images": 20, "sides": {"dgjax": ours, "torch": theirs}}) == [
        ("work", "dgjax", "10.0", "4.0", "20.0", "", "1.0", "9.0"),
        ("", "torch", "4.0", "2.0", "5.0", "2.50x", "2.0", "4.0"),
    ]
    assert lines("work", {"images": 20, "sides": {}})[0][1] == "not measured"


def sign(path):
    with path.open("a") as file:
        print(os.getpid(), file=file)


def test_sides_take_two_turns_each_in_a_process_of_their_own(tmp_path):
    set_up = partial(partial, sign, tmp_path / "calls")
    found = measure(Row("work", 1, {"a": set_up, "b": set_up}), repeats=3)
    calls = (tmp_path / "calls").read_text().split()
    a, b = dict.fromkeys(calls)
    assert calls == [a] * 3 + [b] * 3 + [a] * 2 + [b] * 2
    assert len(found["b"]["seconds"]) == 3


def test_each_call_of_the_row_that_trains_takes_the_steps_that_it_counts(monkeypatch):
    monkeypatch.setenv("DGJAX_PIXEL_CACHE_MB", "24")  # which the row sets, and this puts back
    monkeypatch.setattr("dgjax.cli.process.keep_compilations", lambda: None)
    work = feeding.dgjax_steps(42, "tiny", 12)
    assert [int(work().step), int(work().step)] == [feeding.STEPS, 2 * feeding.STEPS]
