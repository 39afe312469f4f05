"""The manual's Python runs, its commands have real options and settings, and its links lead somewhere."""

import dataclasses
import inspect
import re
import shlex

import numpy as np
import pytest
from PIL import Image

import dgjax
from dgjax.config import load_config
from dgjax.main import parse
from tests.support import QUICK, ROOT, write_folder

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page: page.read_text("utf-8") for page in PAGES}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", TEXTS[page], re.DOTALL)


def commands(page):
    script = "".join(blocks(page, "bash")).replace("\\\n", " ")
    lines = re.findall(r"^(?:dgjax|python -m dgjax\.main) ([^>\n]*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if "…" not in line and "$" not in line]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_parse_and_their_configs_build(page):
    for words in commands(page):
        _, args = parse(words)
        choice = getattr(args, "config", "")
        names_a_saved_model = "algorithm.base" in args.overrides
        if choice.startswith("configs/") and not names_a_saved_model:
            load_config(choice, args.overrides).algorithm()


def tiny(algorithm):
    if hasattr(algorithm, "generator"):
        return dataclasses.replace(
            algorithm, base=tiny(algorithm.base), generator="tiny", steps=2, batch_size=8
        )
    return dataclasses.replace(algorithm, **QUICK)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The files that the examples speak of."""
    root = tmp_path_factory.mktemp("examples")
    write_folder(root / "PACS")
    for old, new in zip("abcd", ("art_painting", "cartoon", "photo", "sketch"), strict=True):
        (root / "PACS" / old).rename(root / "PACS" / new)
    Image.open(root / "PACS/photo/bars/0.png").resize((40, 30)).save(root / "dog.jpg")
    return root


# extending.md is a config file, which test_docs.py trains.
WITH_PYTHON = [page for page in PAGES if blocks(page, "python") and page.name != "extending.md"]


@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_python_runs(page, project, monkeypatch):
    """As written, but with a tiny network and small images."""
    code = "\n".join(blocks(page, "python"))
    fit, load_data = dgjax.fit, dgjax.load_data
    monkeypatch.chdir(project)
    monkeypatch.setattr(dgjax, "fit", lambda method, *a, **k: fit(tiny(method), *a, **k), raising=False)
    monkeypatch.setattr(dgjax, "load_data", lambda *a, **k: load_data(*a, **k | {"image_size": 12}))
    for file in sorted(set(re.findall(r'"(model\.(?:onnx|jax))"', code))):
        if file.endswith("onnx"):
            pytest.importorskip("jax2onnx", reason="needs the onnx extra")
        data = dgjax.load_data("PACS", target="sketch")
        dgjax.export(dgjax.fit(dgjax.algorithms.ERM(), data), file, doubt=file.endswith("onnx"))
    given = {
        "images": np.random.default_rng(0).integers(0, 256, (30, 12, 12, 3), np.uint8),
        "labels": ["bars", "checks"] * 15,
        "domains": np.repeat(["site_a", "site_b", "site_c"], 10),
    }
    exec(compile(code, page, "exec"), {"__name__": "__main__", **given})


def test_the_api_page_has_every_function_as_it_is():
    shown = dict(re.findall(r"^`(\w+)(\(.*\))`$", TEXTS[ROOT / "docs" / "api.md"], re.MULTILINE))
    actual = {}
    for name in dgjax.__all__:
        if inspect.isfunction(function := getattr(dgjax, name)):
            arguments = inspect.signature(function).parameters.values()
            actual[name] = str(inspect.Signature([each.replace(annotation=each.empty) for each in arguments]))
    assert shown == actual


def anchors(page):
    """As GitHub makes them from headings."""
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, *(ROOT / "benchmarks").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
