"""The base of every method that trains by gradient descent: it turns a loss into a learner."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from dgjax.algorithms.core import optimizers
from dgjax.algorithms.core.interface import (
    Batch,
    Learner,
    Metrics,
    Parents,
    Plan,
    Pretrained,
    State,
    Task,
    Weights,
    mean_accuracy,
)
from dgjax.algorithms.core.milestones import Milestone, Scheduled
from dgjax.algorithms.core.network import Network
from dgjax.model import Model, Tree
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Count, NonNegative, Positive, Replica

Augmentation = Literal["domainbed", "lrdg", "crop", "none"]


class StepContext(NamedTuple):
    """What a loss may read beside the network and the batch."""

    key: Array
    step: Array  # finished updates
    memory: Any
    parents: Parents


class Loss(NamedTuple):
    value: Array
    net: Network  # as it is after the forward passes
    metrics: Metrics | None = None
    memory: Any = None


Objective = Callable[[Network, Batch, StepContext], Loss]


class Gradient(Scheduled):
    """A method gives `spec`, `initial` and `loss`. One with several updates a step replaces `update`."""

    averages: ClassVar[bool] = False  # whether its read-out is already an average of weights
    passes: ClassVar[float] = 1.0  # see `Plan`
    milestones: ClassVar[Mapping[str, int]] = {"warmup_steps": 0}

    steps: Count = 5001
    batch_size: Count = 32
    optimizer: optimizers.Optimizer = "adam"
    lr: Positive = 5e-5
    weight_decay: NonNegative = 0.0
    schedule: optimizers.Schedule = "constant"
    warmup_steps: Milestone = 0
    augmentation: Augmentation = "domainbed"
    replacement: bool = True  # False shuffles each epoch instead
    eval_every: Count = 300
    selection: Literal["validation", "last"] = "validation"
    batch_norm: Literal["frozen", "train"] = "frozen"  # frozen keeps the statistics; scale and shift train
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto is bfloat16 where that is quicker
    remat: bool = False  # recompute activations in the backward pass, to save memory
    replica: Replica = 0  # another draw of the initial weights and the batches, on the same split

    def initial(self, key: Array, task: Task, parents: Parents) -> Weights:
        """The weights to train. Keys that are no part of the model, such as a critic, are not saved."""
        raise NotImplementedError

    def loss(self, net: Network, batch: Batch, ctx: StepContext) -> Loss:
        raise NotImplementedError

    def initial_memory(self, task: Task, start: Weights) -> Any:
        """What the first step finds in `ctx.memory`. Later steps find the last `Loss.memory`."""
        return None

    def frozen(self, path: tuple[str, ...]) -> bool:
        """Whether the weight at this path stays as it starts."""
        return False

    def rate(self, path: tuple[str, ...]) -> float:
        """The multiple of `lr` that the weight at this path trains at."""
        return 1.0

    def groups(self, task: Task) -> tuple[tuple[int, ...], ...]:
        """The sources that fill each column of a batch."""
        return task.separately

    def length(self, task: Task) -> int:
        return self.steps

    @property
    def known_length(self) -> int:
        return self.steps

    def counted(self, task: Task) -> Self:
        """The same run, with its length and milestones in steps."""
        return self

    def check(self, task: Task) -> None:
        super().check(task)
        self.check_milestones(self.length(task))

    def constant_blocks(self, task: Task) -> Mapping[str, int]:
        """For each tower, the leading blocks that never change. Without augmentation they are cached."""
        return {}

    def plan(self, task: Task) -> Plan:
        steps = self.length(task)
        return Plan(
            steps=steps,
            batch_size=self.batch_size,
            groups=self.groups(task),
            validate_at=(*range(self.eval_every, steps, self.eval_every), steps),
            score=mean_accuracy if self.selection == "validation" else None,
            augmentation=self.augmentation,
            replacement=self.replacement,
            precision=self.precision,
            replica=self.replica,
            cached=self.constant_blocks(task) if self.augmentation == "none" else {},
            passes=self.passes,
        )

    def learner(self, task: Task) -> Learner:
        method = self.counted(task)

        def init(key: Array, parents: Parents) -> State:
            start = method.initial(key, task, parents)
            optimizer = method.initial_optimizer(start.params)
            memory = method.initial_memory(task, start)
            return State(jnp.zeros((), jnp.int32), start.params, start.stats, optimizer, memory)

        def step(key: Array, state: State, parents: Parents, batch: Batch) -> tuple[State, Metrics]:
            ctx = StepContext(key, state.step, state.memory, parents)
            share = optimizers.factor(method.schedule, state.step, method.length(task), method.warmup_steps)
            state, metrics = method.update(task, state, batch, ctx, method.lr * share)
            return state._replace(step=ctx.step + 1), metrics

        return Learner(init, step, functools.partial(method.read_out, task))

    def read_out(self, task: Task, state: State, parents: Parents) -> Model:
        """The model to validate and keep, without the parts that only serve training."""
        model = self.model(task, state.params, state.stats, parents)
        params = {part: model.params[part] for part in model.spec.parts}
        return Model(model.spec, params, {part: each for part, each in model.stats.items() if part in params})

    def update(
        self, task: Task, state: State, batch: Batch, ctx: StepContext, lr: Array
    ) -> tuple[State, Metrics]:
        """One step down the gradient of `loss`."""
        return self.descend(task, state, batch, ctx, lr)

    def descend(
        self,
        task: Task,
        state: State,
        batch: Batch,
        ctx: StepContext,
        lr: Array | float,
        objective: Objective | None = None,
        optimizer: str | None = None,
    ) -> tuple[State, Metrics]:
        """One step down `objective`, by default `loss`, with one of the `optimizers` if it is named."""
        grads, loss = self.gradient(objective or self.loss, task, state, batch, ctx)
        state = self.apply(state._replace(stats=self.stats_after(loss, state)), grads, lr, optimizer)
        return state._replace(memory=loss.memory), {"loss": loss.value, **(loss.metrics or {})}

    def apply(self, state: State, grads: Tree, lr: Array | float, optimizer: str | None = None) -> State:
        """The weights and the optimiser after one update."""
        if optimizer is None:
            params, moved = optimizers.descend(self.direction(), state.optimizer, state.params, grads, lr)
            return state._replace(params=params, optimizer=moved)
        direction = self.optimizers()[optimizer]
        params, moved = optimizers.descend(direction, state.optimizer[optimizer], state.params, grads, lr)
        return state._replace(params=params, optimizer=state.optimizer | {optimizer: moved})

    def gradient(
        self, objective: Objective, task: Task, state: State, batch: Batch, ctx: StepContext
    ) -> tuple[Tree, Loss]:
        net_key, loss_key = jax.random.split(ctx.key)
        ctx = ctx._replace(key=loss_key, parents=jax.lax.stop_gradient(ctx.parents))

        def value(params: Tree) -> tuple[Array, Loss]:
            model = self.model(task, optimizers.stop_gradient(params, self.frozen), state.stats, ctx.parents)
            loss = objective(self.network(model, net_key), batch, ctx)
            return loss.value, loss

        return jax.grad(value, has_aux=True)(state.params)

    def direction(self) -> optax.GradientTransformation:
        plain = optimizers.direction(self.optimizer, self.weight_decay)
        return optimizers.scale_each(optimizers.freeze(plain, self.frozen), self.rate)

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        """The optimisers by name, for a method in which several take turns."""
        return {}

    def initial_optimizer(self, params: Tree) -> optax.OptState:
        named = {name: direction.init(params) for name, direction in self.optimizers().items()}
        return named or self.direction().init(params)

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        return Model(self.spec(task), params, stats)

    def network(self, model: Model, key: Array) -> Network:
        return Network(model, key, train_bn=self.batch_norm == "train", remat=self.remat)

    @staticmethod
    def stats_after(loss: Loss, state: State) -> Tree:
        return {part: loss.net.model.stats[part] for part in state.stats}


def pretrained(role: str, backbone: str, weights: str) -> dict[str, Pretrained]:
    """The parent that a `weights` setting asks for: "default", "none", a hub id or a file."""
    source = {"default": get_backbone(backbone).weights, "none": None}.get(weights, weights)
    return {} if source is None else {role: Pretrained(backbone, source)}


def initial_backbone(key: Array, backbone: str, task: Task, loaded: Weights | None) -> Weights:
    return loaded or Weights(*get_backbone(backbone).init(key, task.image_size))
