import base64
import csv
import html.parser
import io
import json
import re
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from PIL import Image

from dgjax.algorithms import ERM
from dgjax.data import benchmarks
from dgjax.experiments.report import published
from dgjax.main import main
from dgjax.training.keys.graph import contents, describe, stage_of, task_of
from tests.experiments.records import cells, command, right, write_result
from tests.support import python

AWKWARD = ("=1+1", "<b>&amp;", "_50%$x$|[y]")


def test_means_errors_and_the_worst_domain(tmp_path, capsys):
    for seed, (on_a, on_b) in enumerate([(5, 9), (6, 9), (10, 9)]):
        write_result(tmp_path, "erm", "a", seed, right(on_a))
        write_result(tmp_path, "erm", "b", seed, right(on_b))
    write_result(tmp_path, "coral", "a", 0, right(8))
    found = cells(capsys, tmp_path)
    erm, coral = found["erm", "a"], found["coral", "a"]
    assert (erm["mean"], erm["stderr"], erm["seeds"]) == pytest.approx((0.7, np.sqrt(0.07 / 3), 3))
    assert (erm["over_targets"]["mean"], erm["over_targets"]["worst_domain"]) == (pytest.approx(0.8), "a")
    assert (erm["seconds"], erm["calibration_error"]) == pytest.approx((15, 0.05))
    assert (coral["stderr"], coral["over_targets"]["mean"]) == (None, None)
    assert coral["difference"]["mean"] == pytest.approx(0.3)  # against seed 0 alone
    text = command(capsys, "report", tmp_path)
    assert re.search(r"ERM +70.0 ± 15.3 +90.0 ± 0.0 +80.0 ± 7.6\nCORAL +80.0 \(1 seed\) +not run +-\n", text)


@pytest.mark.full
@pytest.mark.parametrize(
    "change",
    [
        dict(protocol="official"),
        dict(backbone="other"),
        dict(image_size=24),
        dict(resize="crop"),
        dict(fingerprint="0" * 16),
        dict(sources=["b"]),
        dict(settings={"weights": "none"}),
        dict(contents={"backbone": "0" * 16}),
    ],
)
def test_unlike_runs_are_neither_averaged_nor_paired(tmp_path, capsys, change):
    write_result(tmp_path, "erm", seed=0, correct=right(2))
    write_result(tmp_path, "erm", seed=1, correct=right(8), **change)
    write_result(tmp_path, "coral", seed=0, **change)
    entries = json.loads(command(capsys, "report", tmp_path, "--json"))
    assert sorted(entry["mean"] for entry in entries) == [0.2, 0.5, 0.8]
    assert not any(entry["difference"] for entry in entries)
    assert len(set(re.findall("^toy: .*", command(capsys, "report", tmp_path), re.MULTILINE))) == 2


def test_other_settings_on_another_seed_are_not_a_repeat(tmp_path, capsys):
    write_result(tmp_path, seed=0, correct=right(2))
    write_result(tmp_path, seed=1, correct=right(8), settings={"lr": 0.5})
    means = {name: entry["mean"] for (name, _), entry in cells(capsys, tmp_path).items()}
    assert means == {"erm": 0.2, "erm [lr=0.5]": 0.8}


def test_each_rule_picks_its_own_candidate(tmp_path, capsys):
    # lr: source validation, its two folds, the oracle's holdout, the target
    for lr, (source, folds, holdout, target) in {
        1: (0.9, (5, 5), 0.1, 1),
        2: (0.8, (4, 8), 0.2, 2),
        3: (0.7, (7, 1), 0.3, 3),
        4: (0.6, (10,), 0.0, 10),
    }.items():
        own = dict(settings={"lr": lr})
        scores = dict(validation_accuracy=source, scored={"holdout_accuracy": holdout})
        write_result(tmp_path, correct=right(target), **own, **scores)
        for (held_out, kept), fold in zip(("bc", "cb"), folds, strict=False):
            write_result(
                tmp_path, target=held_out, correct=right(fold), folder="folds", sources=[kept], **own
            )
    for rule, mean in {"source": 0.1, "leave-one-out": 0.2, "oracle": 0.3}.items():
        (entry,) = cells(capsys, tmp_path, f"--selection={rule}").values()
        assert (entry["mean"], entry["seeds"], entry["selection"]) == (mean, 1, rule)
    assert "20.0 (1 without folds)" in command(capsys, "report", tmp_path, "--selection=leave-one-out")
    for kind in ("text", "markdown", "latex", "csv", "html"):
        assert "oracle" in command(capsys, "report", tmp_path, "--selection=oracle", f"--format={kind}")


def test_a_post_hoc_method_is_paired_with_its_own_base(tmp_path, capsys):
    write_result(tmp_path, correct=right(9), settings={"lr": 0.5}, validation_accuracy=1.0)
    for base, (before, after) in {"erm": (4, 5), "coral": (7, 5)}.items():
        stage = write_result(tmp_path, base, correct=right(before))
        settings = {"base": {"name": base, "weights": "default"}}
        write_result(tmp_path, "dispel", correct=right(after), settings=settings, base_stage=stage)
    differences = {name: entry["difference"] for (name, _), entry in cells(capsys, tmp_path).items()}
    assert {
        name: (each["against"], round(each["mean"], 6)) for name, each in differences.items() if each
    } == {
        "coral": ("erm", -0.2),
        "dispel": ("its erm", 0.1),
        "dispel:coral": ("its coral", -0.2),
    }


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("awkward")
    for target in AWKWARD:
        for name in ("erm", "_<i>"):
            stage = workdir / "stages" / write_result(workdir, name, target, domains=AWKWARD, dataset="@set")
            (stage / "model").mkdir(parents=True)
            (stage / "metrics.jsonl").write_text('{"step": 1, "loss": 2, "validation/accuracy": 0.5}\n')
    (stage / "model" / "analysis").mkdir()
    Image.new("RGB", (2, 2)).save(stage / "model" / "analysis" / "tsne.png")
    figures = [{"name": "tsne", "title": "<script>", "uses_target": True}]
    (stage / "model" / "analysis" / "analysis.json").write_text(json.dumps({"figures": figures}))
    return workdir


def test_the_page_is_self_contained_and_names_stay_text(awkward, tmp_path, capsys):
    assert command(capsys, "report", awkward, f"--out={tmp_path / 'page.html'}") == ""
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert {*AWKWARD, "_<i>", "<script> (uses the target)"} <= set(page.texts)
    assert not page.tags & {"b", "i", "script", "link"}
    kinds = [link.split(";")[0] for link in page.links]
    assert kinds == ["data:image/svg+xml"] * 3 + ["data:image/png"]
    for link in page.links[:3]:
        drawn = "".join(ET.fromstring(base64.b64decode(link.split(",")[1])).itertext())
        assert all(name in drawn for name in (*AWKWARD, "_<i>"))


def test_names_stay_text_in_the_other_formats(awkward, capsys):
    def report(kind):
        return command(capsys, "report", awkward, f"--format={kind}")

    rows = list(csv.DictReader(io.StringIO(report("csv"))))
    assert {row["target"] for row in rows} == {"'=1+1", *AWKWARD[1:], ""}
    assert {row["dataset"] for row in rows} == {"'@set"}
    assert r"| &lt;b&gt;&amp;amp; | =1+1 | \_50%\$x\$\|\[y\] |" in report("markdown")
    assert r"& \textless{}b\textgreater{}\&amp; & =1+1 & \_50\%\$x\$\textbar{}{[}y] &" in report("latex")
    assert not re.search(r"(?<!\\)[%_]", report("latex").split("\n", 1)[1])
    assert all(name in report("text") for name in AWKWARD)


def test_published_figures_are_marked_and_kept_apart(tmp_path, capsys):
    write_result(tmp_path, target="sketch", domains=tuple(benchmarks.PACS.counts))
    assert "88.2" not in command(capsys, "report", tmp_path)
    text = command(capsys, "report", tmp_path, "--published")
    assert re.search(r"DISPEL \(published\) +resnet50 +87.1 +82.5 +98.0 +85.2 +88.2", text)
    assert len(cells(capsys, tmp_path, "--published")) == 1
    rows = csv.DictReader(io.StringIO(command(capsys, "report", tmp_path, "--published", "--format=csv")))
    assert [row["mean"] for row in rows if row["kind"] != "published"] == ["0.5"]


def test_published_domains_add_up_to_the_published_averages():
    for name, figures in published.FIGURES.items():
        for figure in (figure for figure in figures if figure.domains):
            assert len(figure.domains) == len(benchmarks.named(name).counts)
            assert np.mean(figure.domains) == pytest.approx(figure.average, abs=0.07)


def test_bad_folders_and_records_are_named(tmp_path, capsys):
    assert "no folder" in command(capsys, "report", tmp_path / "absent", status=2)
    assert "holds no run" in command(capsys, "report", tmp_path, status=2)
    path = tmp_path / "results" / f"{write_result(tmp_path)}.json"
    path.write_text('{"format": "dgjax.result", "version": 4}')
    error = command(capsys, "report", tmp_path, status=2)
    assert "Upgrade dgjax" in error and path.name in error


@pytest.mark.parametrize("folder", ["results", "folds", "sweeps"])
@pytest.mark.parametrize("ending", ["", "1}"])
def test_a_damaged_record_is_named_and_the_rest_reported(folder, ending, tmp_path, capsys):
    write_result(tmp_path, correct=right(7))
    (tmp_path / folder).mkdir(exist_ok=True)
    kind = "sweep" if folder == "sweeps" else "result"
    (tmp_path / folder / "cut.json").write_text(f'{{"format": "dgjax.{kind}", "version": {ending}')
    assert main(["report", str(tmp_path), "--json"]) == 0
    printed = capsys.readouterr()
    assert [entry["mean"] for entry in json.loads(printed.out)] == [0.7]
    assert "cut.json is damaged" in printed.err


@pytest.mark.parametrize("damage", ["deleted", "cut short", "one bit"])
def test_without_its_predictions_a_run_is_paired_by_its_accuracy_alone(damage, tmp_path, capsys):
    write_result(tmp_path, correct=right(2))
    file = tmp_path / "results" / f"{write_result(tmp_path, 'coral', correct=right(7))}.parquet"
    content = file.read_bytes()
    file.write_bytes(content[:-9] if damage == "cut short" else content[:40] + b"\xff" + content[41:])
    if damage == "deleted":
        file.unlink()
    assert main(["report", str(tmp_path), "--json"]) == 0
    printed = capsys.readouterr()
    gain = json.loads(printed.out)[1]["difference"]
    assert (gain["mean"], gain["covers"]) == (pytest.approx(0.5), "nothing")
    assert f"{file.name} is damaged" in printed.err


def test_renamed_data_stays_in_one_table(tmp_path, capsys):
    write_result(tmp_path, seed=0, correct=right(2), dataset="toy")
    write_result(tmp_path, seed=1, correct=right(8), dataset="toy_copy")
    (entry,) = json.loads(command(capsys, "report", tmp_path, "--json"))
    assert (entry["mean"], entry["seeds"]) == (0.5, 2)
    assert "under another name: toy_copy" in command(capsys, "report", tmp_path)


def test_weights_are_told_apart_by_content_and_not_by_path(data, tmp_path, capsys):
    for seed, (name, content) in enumerate([("w.pth", b"1"), ("moved.pth", b"1"), ("w.pth", b"2")]):
        (tmp_path / name).write_bytes(content)
        algorithm = ERM(backbone="small", weights=tmp_path / name)
        about = contents(stage_of(algorithm, data, tmp_path), task_of(data.sources))
        write_result(
            tmp_path, seed=seed, correct=right(2 * seed), settings=describe(algorithm), contents=about
        )
    entries = json.loads(command(capsys, "report", tmp_path, "--json"))
    assert sorted((entry["mean"], entry["seeds"]) for entry in entries) == [(0.1, 2), (0.4, 1)]
    assert len(set(re.findall("^toy: .*", command(capsys, "report", tmp_path), re.MULTILINE))) == 2


def test_a_subclass_that_keeps_a_built_in_name_is_not_that_method(data, tmp_path, capsys):
    class Mine(ERM):
        def rate(self, path):
            return 2.0

    for cls, count in {ERM: 2, Mine: 8}.items():
        about = contents(stage_of(cls(backbone="small"), data, tmp_path), task_of(data.sources))
        write_result(tmp_path, correct=right(count), contents=about)
    means = {name: entry["mean"] for (name, _), entry in cells(capsys, tmp_path).items()}
    assert means == {"erm": 0.2, f"erm (code {about['code'][:8]})": 0.8}


def test_out_writes_through_a_symbolic_link(tmp_path, capsys):
    write_result(runs := tmp_path / "runs")
    (tmp_path / "paper.txt").write_text("old")
    (tmp_path / "link.txt").symlink_to("paper.txt")
    command(capsys, "report", runs, f"--out={tmp_path / 'link.txt'}", "--overwrite")
    assert (tmp_path / "link.txt").is_symlink()
    assert (tmp_path / "paper.txt").read_text("utf-8").startswith(command(capsys, "report", runs))


@pytest.mark.parametrize(
    ("fewer", "sources", "caveat"), [(0, 3, None), (1, 3, "a subset"), (0, 2, "fewer domains")]
)
def test_published_figures_beside_part_of_a_benchmark_say_so(fewer, sources, caveat, tmp_path, capsys):
    counts = {name: images - fewer for name, images in benchmarks.PACS.counts.items()}
    record = dict(counts=counts, classes=7, fingerprint="f", differs_from_published=None)
    write_result(tmp_path, target="sketch", data=record, sources=[*counts][:sources])
    for kind in ("text", "csv", "latex"):
        text = command(capsys, "report", tmp_path, "--published", f"--format={kind}")
        assert re.search(f"Not comparable.*{caveat}", text) if caveat else "Not comparable" not in text


@pytest.mark.full
def test_a_report_needs_no_jax(awkward):
    script = "import sys; from dgjax.main import main; main(sys.argv[1:]); sys.exit('jax' in sys.modules)"
    done = python("-c", script, "report", awkward, "--format=html")
    assert done.returncode == 0 and "</html>" in done.stdout, done.stderr
