import json
import os
import subprocess
import sys
import zipfile

from tests.support import ROOT, python


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    built = python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}")
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        sources = {
            path.relative_to(ROOT).as_posix()
            for path in (ROOT / "dgjax").rglob("*.*")
            if path.suffix != ".pyc"
        }
        assert sources <= set(wheel.namelist())
    script = (
        "import dgjax.main; assert dgjax.main.__file__.startswith('"
        + str(tmp_path)
        + "'); dgjax.main.program()"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "--config=configs/demo.py:algorithm=erm",
        "--config.algorithm.steps=3",
        "--json",
    ]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    finished = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["images"] == 360 and (tmp_path / "runs" / "results").is_dir()
