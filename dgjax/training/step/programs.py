"""Compiles a method's `init` and `step` once for each shape, whatever its rates, decays and weights.

Every setting that is a float enters as a traced argument. One that the method's Python branches on, or uses
for a shape, fails to trace. It is then compiled in, as whole numbers are. So is a zero, which often switches
some work off, unless it is a dropout or a decay: those cost nothing, and a search draws them.
"""

import collections
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import cachetools
import jax
import jax.numpy as jnp
from jax import Array

from dgjax.algorithms.core.interface import Algorithm, Metrics, Parents, Plan, State, Task, nested
from dgjax.model import user_code
from dgjax.runtime import devices, storage
from dgjax.runtime.console import log
from dgjax.training.keys.graph import describe
from dgjax.training.step import steps

Numbers = Mapping[str, Any]  # by dotted name

# For each nesting of methods, the floats that were found to decide its structure.
_structural: dict[tuple[type, ...], set[str]] = collections.defaultdict(set)
_jitted: cachetools.LRUCache[Any, Any] = cachetools.LRUCache(32)


@dataclasses.dataclass(frozen=True)
class Program:
    algorithm: Algorithm
    task: Task
    plan: Plan
    shardings: Any  # of the state

    def initial_state(self, key: Array, parents: Parents) -> State:
        def init(method: Algorithm, *arguments: Any) -> State:
            return steps.init(method.learner(self.task), *arguments)

        compiled, numbers = self._compile(init, (key, parents), out_shardings=self.shardings)
        return compiled(key, parents, numbers=numbers)

    def step(self, *arguments: Any) -> tuple[jax.stages.Compiled, Numbers]:
        """The step for a key, a state, parents and rows like these, and the `numbers` to call it with.

        The state is donated. Parents are a separate argument, so they are never copied or compiled in.
        """

        def step(method: Algorithm, *arguments: Any) -> tuple[State, Metrics]:
            return steps.step(method.learner(self.task), self.plan, self.task.image_size, *arguments)

        shardings = self.shardings, devices.replicated()
        return self._compile(step, arguments, donate_argnums=1, out_shardings=shardings)

    def _compile(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], **options: Any
    ) -> tuple[jax.stages.Compiled, Numbers]:
        structural = _structural[_classes(self.algorithm)]
        while True:
            floats = {name: x for name, x in floats_of(self.algorithm).items() if name not in structural}
            numbers = devices.replicate(jax.tree.map(jnp.asarray, floats))  # hosts compare them, rounded
            key = self._key(function.__name__, floats)
            if key not in _jitted:
                _jitted[key] = jax.jit(_taking_numbers(function, self.algorithm), **options)
            try:
                lowered = _jitted[key].lower(*arguments, numbers=numbers)
            except Exception as error:  # libraries refuse a tracer in many ways
                if not floats:
                    raise
                # JAX's own errors name the argument. A fault that has another cause shows again at the end.
                named = {name for name in floats if f"['{name}']" in str(error)} or set(floats)
                log.debug("%s is compiled for each value of %s", self.algorithm.name, sorted(named))
                structural |= named
            else:
                return lowered.compile(), numbers

    def _key(self, function: str, traced: Numbers) -> tuple[Any, ...]:
        """All that the compiled function depends on, beside the shapes of its arguments."""
        blank = with_numbers(self.algorithm, dict.fromkeys(traced, 0.5))
        backbones = map(user_code.of_backbone, self.algorithm.spec(self.task).towers.values())
        settings = storage.digest(
            [describe(blank, for_key=True), describe(blank), sorted(traced), *backbones]
        )
        inputs = self.task, self.plan.augmentation, steps.compute_dtype(self.plan)
        return function, _classes(self.algorithm), settings, inputs, *jax.tree.leaves(self.shardings)


def _classes(algorithm: Algorithm) -> tuple[type, ...]:
    return tuple(map(type, nested(algorithm)))


def _taking_numbers(function: Callable[..., Any], algorithm: Algorithm) -> Callable[..., Any]:
    def traced(*arguments: Any, numbers: Numbers) -> Any:
        return function(with_numbers(algorithm, numbers), *arguments)

    traced.__name__ = function.__name__
    return traced


def floats_of(algorithm: Algorithm) -> dict[str, float]:
    """Those of the methods within it too. None, if it keeps a value that it may have derived from them."""
    settings = {field.name: getattr(algorithm, field.name) for field in dataclasses.fields(algorithm)}
    if vars(algorithm).keys() != settings.keys():
        return {}
    floats: dict[str, float] = {}
    for name, value in settings.items():
        if isinstance(value, Algorithm):
            floats |= {f"{name}.{inner}": x for inner, x in floats_of(value).items()}
        elif isinstance(value, float) and (value != 0 or name.endswith(("dropout", "weight_decay"))):
            floats[name] = value
    return floats


def with_numbers(algorithm: Algorithm, numbers: Numbers) -> Algorithm:
    """A copy with other values, which are not checked."""
    changed = copy.copy(algorithm)
    for path, value in numbers.items():
        name, _, rest = path.partition(".")
        vars(changed)[name] = with_numbers(getattr(changed, name), {rest: value}) if rest else value
    return changed
