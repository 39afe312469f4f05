"""What the long experiments share: a process set up as the dgjax command's, and a check on resuming."""

import pathlib
import sys
from collections.abc import Callable
from typing import NoReturn

from dgjax.cli import process
from dgjax.errors import TrainingError
from dgjax.runtime.huge_pages import restart_with_huge_pages


def start(main: Callable[[], None]) -> NoReturn:
    restart_with_huge_pages()
    process.set_up()
    process.keep_compilations()
    sys.exit(process.exit_status(main))


def check_base(found: str, recorded: str, record: pathlib.Path) -> None:
    """One seed trains another model on another processor, and a gain must be over the model it builds on."""
    if found != recorded:
        raise TrainingError(
            f"The base in this --workdir is not the one in {record}, so the gain would not be paired. "
            "Give the --workdir that made that record, or another --records to measure both again."
        )
