import shutil

import pytest

TOOLS = "bash cat cp flock gzip mkdir nohup rm sleep tail tar true"


@pytest.fixture
def programs(tmp_path):
    """A folder to be the whole of PATH, so that no real gcloud, pip or Slurm can be reached."""
    (folder := tmp_path / "bin").mkdir()
    for tool in TOOLS.split():
        (folder / tool).symlink_to(shutil.which(tool) or pytest.skip(f"the workers' scripts need {tool}"))

    def add(name, script):
        (folder / name).write_text(f"#!{folder / 'bash'}\n{script}\n")
        (folder / name).chmod(0o755)

    add.folder = folder
    return add
