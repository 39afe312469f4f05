"""Result records: one JSON file for each scored run, in a work folder's `results/`."""

from typing import Any

RESULT_VERSION = 1
Result = dict[str, Any]
