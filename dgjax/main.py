"""The command line: `dgjax VERB …`, or `python -m dgjax.main VERB …`. No verb means `train`."""

import argparse
import contextlib
import importlib
import io
import json
import pathlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from dgjax import __version__
from dgjax.cli import process
from dgjax.config import run_file
from dgjax.errors import ConfigError, unknown
from dgjax.runtime.console import log, show_logs
from dgjax.runtime.huge_pages import restart_with_huge_pages

# Verb NAME is cli/NAME.py, with `add_arguments(parser)` and `run(args) -> (JSON value, text)`.
# It may have a context manager, `surroundings(args)`, for what must start before a plugin can start JAX.
VERBS = {
    "train": "train a model and score it on the unseen domain (the default)",
    "demo": "ERM, DISPEL and LRDG on a toy task, with no download",
    "sweep": "train several algorithms on every target and seed",
    "report": "tables and paired comparisons from a work folder",
    "data": "what is in a data set, and what is wrong with it",
    "predict": "label images with a saved model",
    "evaluate": "score a saved model on labelled images",
    "pick": "choose images of a new site to label",
    "adapt": "measure a model at a new site, and adapt it there",
    "monitor": "test whether a site's images have drifted",
    "distill": "train a small, quick model that answers as a saved one does",
    "analyze": "figures of a saved model's features, masks and mistakes",
    "import": "make a model from a classifier that PyTorch trained",
    "export": "write a model that runs without dgjax",
}
EXAMPLES = """examples:
  dgjax demo
  dgjax --config=configs/dispel_pacs.py:cpu --config.data.root=PACS --config.data.target=sketch
  dgjax --config=configs/folder.py:cpu,algorithm=swad --config.data.root=DIR --config.data.target=site_b
  dgjax predict --model=DIR photos/

Run a command again to resume it. `dgjax VERB --help` lists a verb's options."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> tuple[Any, argparse.Namespace]:
    named = bool(argv) and not argv[0].startswith("-")
    verb = argv[0] if named else "train"
    rest = list(argv[1:] if named else argv or ["--help"])
    if verb not in VERBS:
        raise ConfigError(unknown("verb", verb, VERBS))
    verbs = "".join(f"  {name:<9} {about}\n" for name, about in VERBS.items())
    module = importlib.import_module(f"dgjax.cli.{verb}")
    parser = Parser(
        prog=f"dgjax {verb}" if named else "dgjax",
        description=module.__doc__ if named else "Domain generalization for image classifiers, in JAX.",
        epilog=f"verbs:\n{verbs}\n{EXAMPLES}" if verb == "train" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.add_arguments(parser)
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py",
        help="a file to run first, which registers your algorithms and backbones",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON value")
    parser.add_argument("--quiet", action="store_true", help="show only warnings and errors on stderr")
    parser.add_argument("--version", action="version", version=f"dgjax {__version__}")
    overrides = {}
    if hasattr(module, "split_overrides"):
        rest, overrides = module.split_overrides(rest)
    # The first lets a table follow an option, as in `adapt SITE --out=NEW labels.csv`, but mishandles "--".
    read = parser.parse_intermixed_args if "--" not in rest else parser.parse_args
    return module, read(rest, argparse.Namespace(overrides=overrides))


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for a mistake that the user can fix, or what the verb set as `args.status`."""
    process.set_up()
    return process.exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str]) -> int:
    verb, args = parse(argv)
    log.setLevel("WARNING" if args.quiet else "INFO")
    show_logs()
    with getattr(verb, "surroundings", contextlib.nullcontext)(args):
        for plugin in args.plugin:
            run_file(pathlib.Path(plugin).expanduser())
        value, text = verb.run(args)
    if args.json or text:
        print(json.dumps(value) if args.json else text, flush=True)
    return getattr(args, "status", 0)


def program() -> NoReturn:
    """`main` as a process of its own, which may therefore restart itself."""
    restart_with_huge_pages()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot encode must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())


if __name__ == "__main__":
    program()
