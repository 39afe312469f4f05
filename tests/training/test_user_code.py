"""However a user's code is reached, an edit changes its hash, and nothing else does."""

import importlib
import json
import pathlib
import sys
import types

import pytest

from dgjax.config.files import run_file
from dgjax.errors import ConfigError
from dgjax.model.user_code import of_algorithm, of_backbone
from dgjax.nets import backbones
from tests.support import python

MINE = """
import contextlib, enum, functools, importlib, logging, os, pathlib, runpy, sys, threading, typing
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np
from dgjax.algorithms import ERM
{setup}
class Mine(ERM):
    which: str = "penalty"
    def extra(self):
        {body}
"""
HELPER = "def penalty(): return VALUE"
DISPATCH = """
@functools.singledispatch
def penalty(x): return 0
@penalty.register(int)
def _(x): return VALUE
"""
OPERATOR = """
class Box:
    def __add__(self, other): return VALUE
"""
AWKWARD = """
LOCK, LOG, KEY, NAMES = threading.Lock(), logging.getLogger("mine"), jax.random.key(VALUE), {"a", "b", "c"}
Pair, Kind = typing.NamedTuple("Pair", [("left", int)]), enum.Enum("Kind", "first second")
class Block(nn.Module):
    @nn.compact
    def __call__(self, x): return nn.Dense(2)(x)
Lifted = nn.remat(Block)
def penalty():
    with LOCK, contextlib.redirect_stdout(sys.stderr):
        LOG.debug("%s", [NAMES, Pair(1), Kind.first])
        return float(Lifted().init_with_output(KEY, jnp.ones(2))[0].sum())
"""
BACKBONE = """
import dgjax
class Net(nn.Module):
    def __call__(self, x, train): return VALUE * x.mean((1, 2))
dgjax.register_backbone("installed VALUE", lambda: Net())
"""


def late(folder):
    return f"sys.path.insert(0, {folder}); import late; sys.path.pop(0); return late.penalty()"


# What comes before the class, the body of its method, and the helper module.
PATTERNS = {
    "getattr": ("import helper", "return getattr(helper, self.which)()", HELPER),
    "globals": (HELPER, "return globals()[self.which]()", ""),
    "a constant by name": ("penalty = VALUE", "return globals()[self.which]", ""),
    "own module": (HELPER, "return getattr(sys.modules[__name__], self.which)()", ""),
    "eval": (HELPER, "return eval(self.which + '()')", ""),
    "singledispatch": (DISPATCH, "return penalty(1)", ""),
    "registry": (
        "from helper import TABLE",
        "return TABLE[self.which]()",
        "TABLE = {'penalty': lambda: VALUE}",
    ),
    "helper": ("import helper", "return helper.penalty()", HELPER),
    "helper's constant": ("import helper as h", "return int(h.SCALE[0])", "SCALE = [VALUE]"),
    "cached": (f"@functools.cache\n{HELPER}", "return penalty()", ""),
    "operator": (OPERATOR, "return Box() + 1", ""),
    "transformed": ("f = jax.grad(lambda *x: x[1] + 2 * x[2], VALUE)", "return float(f(1., 1., 1.))", ""),
    "awkward values": (AWKWARD, "return penalty()", ""),
    "import inside": ("", "import helper; return helper.penalty()", HELPER),
    "from import inside": ("", "from helper import SCALE; return SCALE", "SCALE = VALUE"),
    "package inside": ("", "from package import module; return module.penalty()", HELPER),
    "a path beside it": ("", late("str(pathlib.Path.cwd() / 'lib' / 'deep')"), HELPER),
    "a path above it": ("", late("os.path.join(os.path.dirname(os.getcwd()), 'shared')"), HELPER),
    "a formatted path": ("", late("f'{os.getcwd()}/lib/deep'"), HELPER),
    "a path in a variable": ("", late("os.environ['LIBRARY']"), HELPER),
    "a file by its path": (
        "",
        "return runpy.run_path(f'{os.getcwd()}/lib/deep/late.py')['penalty']()",
        HELPER,
    ),
    "computed import": ("", "return importlib.import_module('hel' + 'per').penalty()", HELPER),
}
INSIDE = [name for name, (setup, _, _) in PATTERNS.items() if not setup]


def write(folder, pattern, value):
    setup, body, helper = (BACKBONE, "pass", "") if pattern == "backbone" else PATTERNS[pattern]
    files = {
        "mine.py": MINE.format(setup=setup, body=body),
        "helper.py": helper,
        "package/__init__.py": "",
        "package/module.py": "from .inner import penalty",
        "package/inner.py": helper,
    }
    elsewhere = {"a path above it": "../shared", "a path in a variable": "../x/y/z"}
    files[f"{elsewhere.get(pattern, 'lib/deep')}/late.py"] = helper
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("VALUE", str(value)))


def forget():
    for name in ("mine", "helper", "late", "package", "package.module", "package.inner"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def load(folder, notebook=False):
    """The algorithm as a new process would have it."""
    forget()
    if not notebook:
        return importlib.import_module("mine").Mine()
    module = sys.modules["mine"] = types.ModuleType("mine")
    exec((folder / "mine.py").read_text(), vars(module))
    return module.Mine()


def hashes(folder):
    found = {}
    sys.dont_write_bytecode = True
    for pattern in PATTERNS:
        for notebook in (False, True):
            write(folder, pattern, 1)
            found[f"{pattern} {notebook}"] = of_algorithm(load(folder, notebook))
    return found


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("LIBRARY", "../x/y/z")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python tells edits apart by second and size
    yield folder
    forget()


@pytest.mark.parametrize("notebook", [False, True], ids=["file", "notebook"])
@pytest.mark.parametrize(
    "pattern",
    [pytest.param(name, marks=[pytest.mark.full] * (name == "awkward values")) for name in PATTERNS],
)
def test_an_edit_changes_the_hash_and_running_the_code_does_not(project, pattern, notebook):
    found = []
    for value in (1, 2, 1):
        write(project, pattern, value)
        mine = load(project, notebook)
        found.append((of_algorithm(mine), mine.extra()))
        assert of_algorithm(mine) == found[-1][0]
    assert found[0] == found[2]
    assert found[0][0] != found[1][0] and found[0][1] != found[1][1]


@pytest.mark.parametrize("pattern", [name for name in PATTERNS if name != "a file by its path"])
def test_old_code_never_runs_under_the_hash_of_an_edited_file(project, pattern):
    write(project, pattern, 1)
    old = load(project)
    if pattern in INSIDE:  # it is imported by the first training
        of_algorithm(old)
    old.extra()
    write(project, pattern, 2)
    assert of_algorithm(old) != of_algorithm(load(project))


def test_an_edit_counts_once_its_file_is_loaded_again(project):
    write(project, "helper", 1)
    mine = load(project)
    before = of_algorithm(mine)
    write(project, "helper", 2)
    assert of_algorithm(mine) == before
    importlib.reload(sys.modules["helper"])
    assert before != of_algorithm(mine) == of_algorithm(load(project))


def test_comments_and_files_that_are_not_imported_play_no_part(project):
    write(project, "helper", 1)
    before = of_algorithm(load(project))
    (project / "mine.py").write_text("# A comment.\n\n" + (project / "mine.py").read_text())
    (project / "plots.py").write_text("import mine")
    assert of_algorithm(load(project)) == before


def test_a_helper_that_cannot_be_found_is_refused(project, monkeypatch):
    monkeypatch.setitem(PATTERNS, "a flag", ("", late("sys.argv[1]"), HELPER))
    write(project, "a flag", 1)
    with pytest.raises(ConfigError, match=r"imports late\..* at the top of the file"):
        of_algorithm(load(project))


def test_a_value_that_no_file_shows_counts(project):
    write(project, "helper's constant", 1)
    mine = load(project)
    before = of_algorithm(mine)
    sys.modules["helper"].SCALE[0] = 5
    assert of_algorithm(mine) != before


def test_an_installed_package_that_holds_the_algorithm_or_backbone_counts(project, monkeypatch):
    installed = project / "site-packages"
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setattr(backbones, "_registered", dict(backbones._registered))
    found = []
    for value in (1, 2):
        write(installed, "backbone", value)
        found += [of_algorithm(load(installed)), of_backbone(f"installed {value}")]
    assert len(set(found)) == 4


@pytest.mark.full
def test_hashes_are_the_same_in_another_process_and_folder(project, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere") / "project"
    elsewhere.mkdir()
    script = f"""
import json, os, pathlib, sys
from tests.training.test_user_code import hashes
os.chdir({str(elsewhere)!r})
sys.path.insert(0, os.getcwd())
print(json.dumps(hashes(pathlib.Path.cwd())))"""
    other = python("-c", script, PYTHONHASHSEED="1")
    assert other.returncode == 0, other.stderr
    assert json.loads(other.stdout) == hashes(project)


def test_a_plugin_keeps_its_hash_after_a_change_of_folder(project, monkeypatch):
    write(project, "helper", 1)
    algorithm = run_file(pathlib.Path("mine.py"))["Mine"]()
    before = of_algorithm(algorithm)
    monkeypatch.chdir(project.parent)
    assert of_algorithm(algorithm) == before
