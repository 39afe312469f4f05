import pathlib
import subprocess
import sys

import pytest

SCRIPT = """
from benchmarks import program
from dgjax.errors import ConfigError

def main():
    {body}

program.start(main)
"""


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("pass", 0, ""),
        ("raise ConfigError('No such target.')", 2, "error: No such target.\n"),
        ("raise KeyboardInterrupt", 130, "Interrupted. Run the same command to continue.\n"),
    ],
)
def test_a_long_experiment_ends_as_the_dgjax_command_does(body, status, message):
    command = [sys.executable, "-c", SCRIPT.format(body=body)]
    ended = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (status, message)
