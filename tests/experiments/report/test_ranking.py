"""The opening of a report, ablations, and LaTeX."""

import base64
import re
import shutil
import subprocess

import pytest
from scipy import stats

from dgjax.scoring.metrics import new_domain_interval
from tests.experiments.records import cells, command, right, write_result


@pytest.fixture(scope="module")
def race(tmp_path_factory):
    """Of 200 images, on three targets and seeds. The probe has another backbone."""
    tmp_path = tmp_path_factory.mktemp("race")
    for target, start in {"a": 100, "b": 120, "c": 140}.items():
        for seed in range(3):
            for name, more in {"erm": 0, "coral": 20, "dann": -30, "vrex": seed - 1}.items():
                write_result(tmp_path, name, target, seed, right(start + more, 200))
            write_result(
                tmp_path, "probe", target, seed, right(start + 40, 200), backbone="big", image_size=24
            )
    write_result(tmp_path, "irm", correct=right(200, 200))
    return tmp_path


def test_it_opens_with_the_answer_and_ranks_all_backbones_together(race, capsys):
    _, answer, table, *_ = command(capsys, "report", race).split("\n\n")
    assert answer == (
        "On unseen domains, Probe leads with 80.0%; Probe (+20.0 points, with another backbone or size), "
        "CORAL (+10.0 points) helped; DANN (-15.0 points) did harm."
    )
    assert re.findall(r"^(\w+) \(", table, re.MULTILINE) == ["Probe", "CORAL", "ERM", "VREx", "DANN"]
    assert "Not ranked, since they lack some targets: IRM" in table and "over seeds only" in table
    assert "Add it" not in command(capsys, "report", race)
    page = command(capsys, "report", race, "--format=html")
    assert re.findall(r'class="bold">([\d.]+)', page.split("</table>")[0]) == ["80.0"]
    assert page.index("leads with") < page.index("<img") < page.index("<table")


def test_another_backbone_is_paired_image_by_image(race, capsys):
    gain = cells(capsys, race)["probe", "a"]["difference"]
    assert (gain["mean"], gain["covers"]) == (pytest.approx(0.2), "seeds and test images")


def test_one_seed_shows_nothing(tmp_path, capsys):
    write_result(tmp_path, correct=right(1))
    write_result(tmp_path, "coral", correct=right(9))
    answer = "On the unseen a, CORAL leads with 90.0%; one seed cannot show that any method helped."
    assert answer in command(capsys, "report", tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["text", "html"])
def test_a_method_has_its_title_but_for_one_line_of_names(race, capsys, kind):
    text = command(capsys, "report", race, f"--format={kind}")
    text = re.sub(r"base64,([^\"]*)", lambda found: base64.b64decode(found[1]).decode(), text)
    before, after = text.split("As commands name them: probe, coral, erm, vrex, dann.")
    names = set(re.findall(r"\b(?:erm|coral|v-?rex|(?:linear )?probe)\b", before + after, re.IGNORECASE))
    assert names == {"ERM", "CORAL", "VREx", "Probe"}


def test_the_range_for_a_new_domain_is_a_prediction_interval(race, capsys):
    half = stats.t.ppf(0.975, 2) * 0.1 * (1 + 1 / 3) ** 0.5
    assert cells(capsys, race)["erm", "a"]["over_targets"]["new_domain"] == pytest.approx([0.6 - half, 1.0])
    draws = stats.norm.rvs(0.5, 0.01, (2000, 5), random_state=0)
    inside = [
        low <= last <= high
        for *seen, last in draws
        for low, high in [new_domain_interval(seen, [None] * len(seen))]
    ]
    assert sum(inside) / len(inside) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(("correct", "warned"), [(7, True), (8, False)])
def test_accuracy_stands_beside_balanced_accuracy_and_guessing(tmp_path, capsys, correct, warned):
    write_result(
        tmp_path, correct=right(correct), scored={"balanced_accuracy": 0.5, "guessing_accuracy": 0.7}
    )
    entry = cells(capsys, tmp_path)["erm", "a"]
    assert (entry["balanced_accuracy"], entry["guessing_accuracy"]) == (0.5, 0.7)
    assert ("ERM does no better than always guessing on a" in command(capsys, "report", tmp_path)) == warned


@pytest.mark.parametrize(("gains", "bold"), [((30, 31, 32), True), ((30, -20, 5), False), ((90,), False)])
def test_bold_needs_the_verdict_that_a_method_is_better(tmp_path, capsys, gains, bold):
    for target in "ab":
        for seed, gain in enumerate(gains):
            write_result(tmp_path, "erm", target, seed, right(100, 200))
            write_result(tmp_path, "coral", target, seed, right(100 + gain, 200))
            write_result(tmp_path, "dann", target, seed, right(90 + gain, 200))
    assert (cells(capsys, tmp_path)["coral", "a"]["difference"]["verdict"] == "better") == bold
    latex = command(capsys, "report", tmp_path, "--format=latex")
    assert [line.count("textbf") for line in latex.splitlines() if " & " in line] == [0, 0, 3 * bold, 0]
    assert ("Bold is the highest" in latex) == bold


def test_an_ablation_has_a_row_for_each_setting_paired_with_the_like_erm(tmp_path, capsys):
    for lr, (erm, coral) in {10: (2, 3), 9: (6, 9)}.items():
        write_result(tmp_path, correct=right(erm), settings={"lr": lr})
        write_result(tmp_path, "coral", correct=right(coral), settings={"lr": lr, "gamma": 1})
    assert len(cells(capsys, tmp_path)) == 2
    found = {name: entry for (name, _), entry in cells(capsys, tmp_path, "--ablation").items()}
    assert list(found) == ["erm [lr=9]", "erm [lr=10]", "coral [lr=9]", "coral [lr=10]"]
    gains = [found[f"coral [lr={lr}]"]["difference"]["mean"] for lr in (9, 10)]
    assert gains == pytest.approx([0.3, 0.1])


def test_latex_is_one_table_with_proper_names_and_no_advice(race, tmp_path, capsys):
    race = shutil.copytree(race, tmp_path / "race")
    stage = write_result(race, "coral", seed=7)
    settings = {"base": {"name": "coral", "weights": "default"}}
    write_result(race, "dispel", seed=7, settings=settings, base_stage=stage, uses_target="it peeks")
    text = command(capsys, "report", race, "--format=latex")
    assert text.count(r"\begin{table}") == 1
    assert r"Probe (big, 24 px) & 70.0 $\pm$ 0.0 (3 seeds) & \textbf{80.0 $\pm$ 0.0 (3 seeds)}" in text
    assert "VREx (tiny, 12 px) & 50.0" in text
    assert re.findall(r"\\caption\{(.*)\}", text) == [
        r"toy, deepdg protocol. Accuracy on each unseen domain, \% (mean $\pm$ standard error over 4 seeds). "
        r"Selected by source validation. Bold is the highest of a column, and only if its paired 95\% "
        "interval puts it above its baseline. "
        "CORAL + DISPEL (tiny, 12 px) uses the target: it peeks."
    ]


def test_latex_has_a_table_and_a_label_for_each_data_set(tmp_path, capsys):
    write_result(tmp_path)
    write_result(tmp_path, fingerprint="0")
    text = command(capsys, "report", tmp_path, "--format=latex")
    assert re.findall(r"\\label\{(.*)\}", text) == ["tab:toy-deepdg", "tab:toy-deepdg-2"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(race, tmp_path, capsys):
    race = shutil.copytree(race, tmp_path / "race")
    write_result(race, "_<i>", "_50%$x$|[y]", dataset="#1 & {2}", fingerprint="0")
    command(capsys, "report", race, f"--out={race / 'tables.tex'}")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    done = subprocess.run(["pdflatex", "-halt-on-error", paper], cwd=race, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
