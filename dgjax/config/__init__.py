"""From a config file and flags to checked values. No ConfigDict travels below this package."""

from dgjax.config.files import Config, load_config, run_file
from dgjax.config.resolve import Text, build

__all__ = ["Config", "Text", "build", "load_config", "run_file"]
