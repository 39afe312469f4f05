"""What a sweep tries: each method's config, with the overrides, grid points and draws that reach it."""

import dataclasses
import itertools
import operator
import re
import shlex
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.random import RandomState

from dgjax import algorithms
from dgjax.config import Config, Text, load_config
from dgjax.config.resolve import Chain, chain_of, full_name, names_of, takes_base
from dgjax.data.splitting.splits import seed_hash
from dgjax.errors import ConfigError, unknown
from dgjax.runtime import devices

Settings = dict[str, Any]  # by dotted name
PREFIX = "algorithm."
DATA_AXES = ("data.image_size", "data.resize", "data.sources")
SHORT = 1000  # steps


@dataclass(frozen=True)
class Candidate:
    """The arguments of one `dgjax train`, short of its target."""

    choice: str
    overrides: Settings
    label: str = dataclasses.field(default="", compare=False)  # tells it from its method's other candidates
    plugins: Sequence[str] = ()
    trial: int = dataclasses.field(default=0, compare=False)  # of the random search

    def config(self) -> Config:
        return load_config(self.choice, self.overrides)

    def command(self, target: str | None, workdir: str) -> str:
        values = self.overrides | {"data.target": target or ""}
        flags = (f"--config.{name}={value}" for name, value in values.items())
        plugins = (f"--plugin={file}" for file in self.plugins)
        return shlex.join(["dgjax", *plugins, f"--config={self.choice}", *flags, f"--workdir={workdir}"])


@dataclass(frozen=True)
class Space:
    """Methods, and the settings to try on them."""

    methods: Mapping[Chain, str]  # the config, with its text after the colon, that gives each
    overrides: Settings
    grid: Mapping[str, Sequence[Any]]
    trials: int = 1  # of the random search; the first keeps the config's own settings
    plugins: Sequence[str] = ()

    def points(self) -> list[Settings]:
        return [dict(zip(self.grid, each, strict=True)) for each in itertools.product(*self.grid.values())]

    def candidate(self, chain: Chain, point: Settings, trial: int, seed: int) -> Candidate:
        given = self.overrides | point
        own = {name.removeprefix(PREFIX): value for name, value in given.items() if name.startswith(PREFIX)}
        rest = {name: value for name, value in given.items() if not name.startswith(PREFIX)}
        placed = {PREFIX + name: value for name, value in self._settings(chain, own, trial, seed).items()}
        if trial:
            placed = _at_one_batch_size(placed, self.candidate(chain, point, 0, seed))
        reached = [name for name, value in point.items() if any(value is v for v in (placed | rest).values())]
        varied = [f"{name.removeprefix(PREFIX)}={point[name]}" for name in reached]
        label = ", ".join(varied + ([f"draw {trial}"] if trial else []))
        return Candidate(self.methods[chain], rest | placed | {"seed": seed}, label, self.plugins, trial)

    def searched(self, chain: Chain) -> dict[str, list[str]]:
        """The settings that the random search draws, and the method's own others."""
        first, second = (self.candidate(chain, self.points()[0], trial, 0).overrides for trial in (0, 1))
        drawn = [name.removeprefix(PREFIX) for name in second if name not in first]
        # The settings that every method inherits are not listed, unless they have a range.
        cls = algorithms.get(chain[0])
        shared = set(names_of("erm")) - set(cls.search) if cls.fine_tunes and cls.name != "erm" else set()
        own = (name for name in names_of(chain[0]) if name not in (*drawn, *shared, "base"))
        return {"drawn": drawn, "fixed": list(own)}

    def _settings(self, chain: Chain, given: Settings, trial: int, seed: int) -> Settings:
        """A method that is both swept and another's base has one set of settings, and so is one stage."""
        named = dict(given)
        if any(other[1:] == chain for other in self.methods):
            named |= {name.removeprefix("base."): v for name, v in given.items() if name.startswith("base.")}
        settings = draw(chain, trial, seed)
        for name in sorted(named, key=lambda name: name.count("base.")):  # the more exact name wins
            where = full_name(chain, name)
            if where:
                settings[where] = named[name]
        if chain[1:] in self.methods and "base" not in given:
            settings |= {f"base.{k}": v for k, v in self._settings(chain[1:], given, trial, seed).items()}
        return settings


def _at_one_batch_size(settings: Settings, default: Candidate) -> Settings:
    """A short run keeps its batch size, since compiling a step for each would take as long as training."""
    config = types.SimpleNamespace(algorithm=default.config().algorithm())
    kept = dict(settings)
    for name in settings.keys() - default.overrides.keys():
        method, _, setting = name.rpartition(".")
        if setting == "batch_size" and 0 < operator.attrgetter(method)(config).steps < SHORT:
            del kept[name]
    return kept


def space_of(
    choice: str,
    names: Sequence[str],
    overrides: Settings,
    grid: Sequence[str],
    trials: int,
    plugins: Sequence[str] = (),
) -> Space:
    """`names` are such as `erm` or `dispel:coral`. With none, it is the config's own algorithm."""
    axes = _parse_grid(grid, overrides)
    choices = [_with_method(choice, name) for name in names] or [choice]
    chains = [chain_of(load_config(each).algorithm_options) for each in choices]
    for name, chain in zip(names, chains, strict=False):
        if chain[: name.count(":") + 1] != tuple(name.split(":")):
            raise ConfigError(
                f"{choice} gave {':'.join(chain)} for {name}. It must read algorithm= and base=."
            )
    methods = dict(zip(chains, choices, strict=True))
    space = Space(methods, overrides, axes, trials, tuple(plugins))
    for name in [*overrides, *space.grid]:
        if name.startswith(PREFIX) and not any(full_name(c, name.removeprefix(PREFIX)) for c in chains):
            known = {PREFIX + each for c in chains for link in c for each in names_of(link)}
            raise ConfigError(unknown(f"setting of {', '.join(c[0] for c in chains)}:", name, sorted(known)))
    return space


def _with_method(choice: str, method: str) -> str:
    """The config's own `base=` stays for the methods that take a base and name none."""
    file, dot_py, text = choice.partition(".py:")
    name, _, base = method.partition(":")
    dropped = ("algorithm=", "base=") if base or not takes_base(name) else ("algorithm=",)
    words = [word for word in map(str.strip, text.split(",")) if word and not word.startswith(dropped)]
    return f"{file}{dot_py[:3]}:" + ",".join(
        [*words, f"algorithm={name}", *([f"base={base}"] if base else [])]
    )


def _parse_grid(axes: Sequence[str], overrides: Settings) -> dict[str, list[Text]]:
    grid: dict[str, list[Text]] = {}
    for axis in axes:
        name, _, text = axis.removeprefix("config.").partition("=")
        values = re.split(r",(?![^(\[]*[)\]])", text)  # a comma in brackets belongs to its value
        if not (name.startswith(PREFIX) or name in DATA_AXES) or not all(values):
            raise ConfigError(
                f"--grid takes algorithm.NAME=A,B,…, such as algorithm.lr=1e-4,3e-4, or values of "
                f"{', '.join(DATA_AXES)}, not {axis!r}."
            )
        if name in grid or name in overrides:
            raise ConfigError(f"{name} is given twice. Put all its values in one --grid.")
        grid[name] = [Text(value.strip(" []" if name == "data.sources" else None)) for value in values]
    return grid


def draw(chain: Chain, trial: int, seed: int) -> Settings:
    """DomainBed's random search: fresh draws for each seed, and a stream of its own for each setting.

    Methods thus meet the same rates and batch sizes. A wrapper trains its base, so it draws for that too.
    """
    if trial == 0:
        return {}
    cls = algorithms.get(chain[0])
    stream = seed_hash(trial, seed)
    for name, sample in cls.search.items():
        if name not in names_of(cls.name):
            raise ConfigError(unknown(f"setting in the `search` of {cls.name}:", name, names_of(cls.name)))
        if not callable(sample):
            raise ConfigError(
                f"{cls.name} searches {name} in {sample!r}. Give a Uniform, LogUniform or OneOf."
            )
    scope = f"{cls.name}." if len(chain) > 1 else ""  # or a method's lr would rise and fall with its base's
    drawn = {
        name: sample(RandomState(seed_hash(stream, scope + name))) for name, sample in cls.search.items()
    }
    if "batch_size" in drawn:
        drawn["batch_size"] += -drawn["batch_size"] % devices.mesh().size
    inner = draw(chain[1:], trial, seed) if cls.trains_base else {}
    return drawn | {f"base.{name}": value for name, value in inner.items()}
