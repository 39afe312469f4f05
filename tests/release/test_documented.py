"""What the released docs show is still there."""

import json
import pathlib

from tests.release import documented

RELEASED = json.loads(pathlib.Path(__file__).with_name("documented.json").read_text())


def test_flags_remain():
    for verb, then in RELEASED["flags"].items():
        assert set(then.split()) <= set(documented.flags(verb)), verb


def test_names_arguments_and_settings_remain():
    def bare(arguments):
        return {each.rstrip(":") for each in arguments}

    for name, then in RELEASED["names"].items():
        now = documented.arguments(name)
        assert bare(then.split()) <= bare(now), name
        in_order = [each for each in then.split() if not each.endswith(":")]
        assert now[: len(in_order)] == in_order, f"{name} has its arguments in another order"
