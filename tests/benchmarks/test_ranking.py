import pytest

from benchmarks.ranking import tables
from benchmarks.ranking.__main__ import config_of, main
from dgjax.runtime import storage


def write(folder, method, run, right, seconds):
    accuracy = right.count("1") / len(right)
    record = dict(right=right, accuracy=accuracy, balanced_accuracy=0.5, validation_accuracy=0.9)
    record |= dict(seconds=seconds, protocol="deepdg", data={"counts": {}})
    storage.write_record(folder / method / f"{run}.json", "ranking", tables.VERSION, record)


def test_a_method_is_set_against_the_erm_of_its_own_targets(tmp_path):
    write(tmp_path, "erm", "a-0", "1100", 10)
    write(tmp_path, "erm", "b-0", "1110", 30)
    write(tmp_path, "coral", "a-0", "1000", 20)
    write(tmp_path, "coral", "b-0", "1110", 36)
    write(tmp_path, "refit", "a-0", "1110", 5)
    write(tmp_path, "refit", "a-1", "0000", 5)  # its ERM is missing
    _, *rows = tables.ranking(tables.read(tmp_path))
    assert [[*row[:3], *row[-2:]] for row in rows] == [
        ["`refit`", "75.0", "+25.0", "+0.5", "1 × 1"],
        ["`erm`", "62.5", "", "1.0", "2 × 1"],
        ["`coral`", "50.0", "-12.5", "1.6", "2 × 1"],
    ]


def test_a_method_is_paired_with_the_erm_that_was_trained_beside_it(folder, tmp_path, monkeypatch):
    def measure(config, workdir):
        right = {"erm": "1110", "refit": "1111"}[config.algorithm().name]
        return dict(right=right, protocol="deepdg", data={"counts": {}})

    monkeypatch.setattr("benchmarks.ranking.__main__.measure", measure)
    records = tmp_path / folder.name
    write(records, "erm", "a-0", "1110", 10)
    write(records, "erm", "b-0", "0000", 10)  # as on another machine
    main([str(folder), "--methods=refit", "--targets", "a", "b", f"--records={tmp_path}"])
    runs = tables.read(records)
    assert tables.gain(runs, "refit").mean == 0.25 and runs["b"][0]["erm"]["right"] == "0000"


def test_a_cost_is_over_the_erm_of_its_own_machine(folder, tmp_path, monkeypatch):
    clock, done = [0.0], set()

    def run(algorithm, *_):
        clock[0] += 0 if algorithm.name in done else {"erm": 2, "coral": 3, "mmd": 5}[algorithm.name]
        done.add(algorithm.name)
        return dict(stage=algorithm.name)

    scored = dict(right="1110", protocol="deepdg", data={"counts": {}})
    monkeypatch.setattr("benchmarks.program.record_of", lambda *_: scored)
    monkeypatch.setattr("benchmarks.ranking.__main__.run", run)
    monkeypatch.setattr("benchmarks.ranking.__main__.time.process_time", lambda: clock[0])
    write(tmp_path / folder.name, "erm", "a-0", "0000", 100)  # as on another machine
    for method in ("coral", "mmd"):
        main(
            [
                str(folder),
                f"--methods={method}",
                "--targets=a",
                f"--records={tmp_path}",
                f"--workdir={tmp_path}",
            ]
        )
    runs = tables.read(tmp_path / folder.name)
    assert [tables._cost(runs, name) for name in ("erm", "coral", "mmd")] == [1, 1.5, 2.5]


def test_rows_of_one_table_share_their_seeds(tmp_path):
    write(tmp_path, "erm", "a-0", "1100", 10)
    write(tmp_path, "erm", "a-1", "0000", 10)
    write(tmp_path, "sma", "a-0", "1110", 10)
    write(tmp_path, "sma", "a-1", "1110", 10)
    write(tmp_path, "coral", "a-0", "1000", 10)

    def accuracies(*seeds):
        _, *rows = tables.ranking(tables.with_seeds(tables.read(tmp_path), seeds))
        return {name.strip("`"): accuracy for name, accuracy, *_ in rows}

    assert accuracies(0) == {"sma": "75.0", "erm": "50.0", "coral": "25.0"}
    assert accuracies(0, 1) == {"sma": "75.0", "erm": "25.0"}


def test_each_seed_shows_its_own_gain_over_both_targets(tmp_path):
    for run, right in {"a-0": "1110", "b-0": "1111", "a-1": "0000", "b-1": "1110"}.items():
        write(tmp_path, "erm", run, "1100", 10)
        write(tmp_path, "sma", run, right, 10)
    header, sma, erm = tables.repeated(tables.read(tmp_path))
    assert header[-2:] == ["Seed 0", "Seed 1"]
    assert [*sma[:3], *sma[-2:]] == ["`sma`", "62.5", "+12.5", "+37.5", "-12.5"]
    assert erm == ["`erm`", "50.0", "", "", "", ""]


@pytest.mark.parametrize(
    ("method", "base"),
    [("dispel", "erm"), ("refit", "erm"), ("swad", "erm_constant_rate"), ("sma", "erm_constant_rate")],
)
def test_a_wrapped_base_is_its_control(folder, method, base):
    assert config_of(method, folder, "d", 0).algorithm().base == config_of(base, folder, "d", 0).algorithm()
