"""Algorithms check their own milestones. This file goes with its calls in stages.py."""


def refuse_long_warm_up(*_: object) -> None: ...


def warn_of_unreached(*_: object) -> None: ...
