"""The base of every method that trains by gradient descent: it turns a loss into a learner."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dgjax.algorithms.core import lora, optimizers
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
from dgjax.runtime.settings import Count, Fraction, NonNegative, Positive, Replica, Whole

Augmentation = Literal["domainbed", "lrdg", "crop", "rotation", "stain", "stain_zoom", "none"]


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


class FineTuned(NamedTuple):
    """The backbone that a method fine-tunes."""

    backbone: str
    prefix: str  # of the parts that hold its weights
    role: str  # of the parent that holds its pretrained weights

    def parts(self, params: Tree) -> list[str]:
        return [part for part in params if part.startswith(self.prefix)]

    def height(self, path: tuple[str, ...]) -> int:
        """How many blocks follow a weight's own. It is 0 outside the backbone."""
        blocks = get_backbone(self.backbone).blocks
        inside = path[0].startswith(self.prefix) and path[1] in blocks
        return blocks[::-1].index(path[1]) if inside else 0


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
    balanced_batches: bool = False  # every class of every source is drawn equally often
    eval_every: Count = 300
    selection: Literal["validation", "last"] = "validation"
    batch_norm: Literal["frozen", "train"] = "frozen"  # frozen keeps the statistics; scale and shift train
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # auto is bfloat16 where that is quicker
    remat: bool = False  # recompute activations in the backward pass, to save memory
    replica: Replica = 0  # another draw of the initial weights and the batches, on the same split

    # These three concern the backbone that a method fine-tunes.
    lora_rank: Whole = 0  # above 0, a transformer changes only by low-rank updates; see lora.py
    layer_decay: Positive | None = None  # each block's rate is this multiple of the next one's
    weight_blend: Fraction = 0.0  # the pretrained weights' share in the final ones, as in WiSE-FT

    @property
    def fine_tuned(self) -> FineTuned | None:
        return None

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
        self.require(self.replacement or not self.balanced_batches, "balances batches only with replacement")
        if self.lora_rank or self.layer_decay or self.weight_blend:
            self._check_fine_tuning(task)

    def _check_fine_tuning(self, task: Task) -> None:
        tuned = self.fine_tuned
        self.require(
            tuned is not None,
            "fine-tunes no backbone, so it takes no lora_rank, layer_decay or weight_blend. If it has a "
            "base, set base.NAME",
        )
        assert tuned is not None
        self.require(
            not self.lora_rank or get_backbone(tuned.backbone).patch > 1,
            f"has LoRA only for transformers, and {tuned.backbone} is none",
        )
        self.require(
            not self.weight_blend or tuned.role in self.parents(task),
            "has no pretrained weights to blend with",
        )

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
            balanced=self.balanced_batches,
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

        def readout(state: State, parents: Parents) -> Model:
            return method.read_out(task, method.blended(state, parents), parents)

        return Learner(init, step, readout)

    def blended(self, state: State, parents: Parents) -> State:
        """The state with its backbone moved back towards the pretrained one, by `weight_blend`."""
        tuned = self.fine_tuned
        if tuned is None or not self.weight_blend:
            return state

        def blend(trained: Tree, start: Tree) -> Tree:
            return trained | {
                part: _towards(trained[part], start, self.weight_blend) for part in tuned.parts(trained)
            }

        start = parents[tuned.role]
        return state._replace(params=blend(state.params, start.params), stats=blend(state.stats, start.stats))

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
        descend: Callable[..., Any] = lora.descend if self.lora_rank else optimizers.descend
        if optimizer is None:
            params, moved = descend(
                self._by_layer(self.direction()), state.optimizer, state.params, grads, lr
            )
            return state._replace(params=params, optimizer=moved)
        direction = self._by_layer(self.optimizers()[optimizer])
        params, moved = descend(direction, state.optimizer[optimizer], state.params, grads, lr)
        return state._replace(params=params, optimizer=state.optimizer | {optimizer: moved})

    def _by_layer(self, direction: optax.GradientTransformation) -> optax.GradientTransformation:
        tuned, decay = self.fine_tuned, self.layer_decay
        if tuned is None or decay is None:
            return direction
        return optimizers.scale_each(direction, lambda path: decay ** tuned.height(path))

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
        def init(direction: optax.GradientTransformation) -> optax.OptState:
            direction = self._by_layer(direction)
            if not (self.fine_tuned and self.lora_rank):
                return direction.init(params)
            parts = self.fine_tuned.parts(params)
            return lora.init(
                direction, params, parts, self.lora_rank, jax.random.key(np.uint32(self.replica))
            )

        named = {name: init(direction) for name, direction in self.optimizers().items()}
        return named or init(self.direction())

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        return Model(self.spec(task), params, stats)

    def network(self, model: Model, key: Array) -> Network:
        return Network(model, key, train_bn=self.batch_norm == "train", remat=self.remat)

    @staticmethod
    def stats_after(loss: Loss, state: State) -> Tree:
        return {part: loss.net.model.stats[part] for part in state.stats}


def _towards(trained: Any, start: Any, share: float) -> Any:
    """Weights that a method has added to a backbone have no start, and stay."""
    if not isinstance(trained, Mapping):
        return trained + share * (start - trained)
    return {
        name: _towards(each, start[name], share) if name in start else each for name, each in trained.items()
    }


def pretrained(role: str, backbone: str, weights: str) -> dict[str, Pretrained]:
    """The parent that a `weights` setting asks for: "default", "none", a hub id or a file."""
    source = {"default": get_backbone(backbone).weights, "none": None}.get(weights, weights)
    return {} if source is None else {role: Pretrained(backbone, source)}


def initial_backbone(key: Array, backbone: str, task: Task, loaded: Weights | None) -> Weights:
    return loaded or Weights(*get_backbone(backbone).init(key, task.image_size))
