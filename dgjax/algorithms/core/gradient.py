"""The base of every method that trains by gradient descent: it turns a loss into a learner."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from dgjax.algorithms.core import checks, fine_tuning, lora, optimizers
from dgjax.algorithms.core.fine_tuning import FineTuned
from dgjax.algorithms.core.interface import (
    Algorithm,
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
from dgjax.algorithms.core.milestones import Milestone
from dgjax.algorithms.core.network import Network
from dgjax.model import Model, Spec, Tree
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


Objective = Callable[[Network, Batch, StepContext], Loss]


class Gradient(Algorithm):
    """A method gives `spec`, `initial` and `loss`. One with several updates a step replaces `update`."""

    averages: ClassVar[bool] = False  # whether its read-out is already an average of weights
    reads_pixels: ClassVar[bool] = False  # whether the loss needs `batch.images`, beyond `net.embed(batch)`
    views: ClassVar[int] = 1  # how many augmentations of each image are in `batch.views`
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

    def optimizers(self) -> Mapping[str, optax.GradientTransformation]:
        """The optimisers by name, for a method in which several take turns."""
        return {}

    def model(self, task: Task, params: Tree, stats: Tree, parents: Parents) -> Model:
        """The model in training, from the weights that train and those of the parents."""
        return Model(self.spec(task), params, stats)

    def check(self, task: Task) -> None:
        super().check(task)
        checks.milestones(self, self._counted(task).steps)
        self.require(self.replacement or not self.balanced_batches, "balances batches only with replacement")
        self.require(self.views == 1 or self.augmentation != "none", "needs an augmentation for its views")
        if self.lora_rank or self.layer_decay or self.weight_blend:
            _check_fine_tuning(self, task)

    def plan(self, task: Task) -> Plan:
        steps = self._counted(task).steps
        same_inputs = self.augmentation == "none" and not self.reads_pixels
        return Plan(
            steps=steps,
            batch_size=self.batch_size,
            groups=self.groups(task),
            validate_at=(*range(self.eval_every, steps, self.eval_every), steps),
            score=mean_accuracy if self.selection == "validation" else None,
            augmentation=self.augmentation,
            views=self.views,
            replacement=self.replacement,
            balanced=self.balanced_batches,
            precision=self.precision,
            replica=self.replica,
            cached=frozen_blocks(self, self.spec(task)) if same_inputs else {},
            passes=self.passes * self.views,
        )

    def learner(self, task: Task) -> Learner:
        method = self._counted(task)
        steps = self.plan(task).steps

        def init(key: Array, parents: Parents) -> State:
            start = method.initial(key, task, parents)
            optimizer = initial_optimizer(method, start.params)
            memory = method.initial_memory(task, start)
            return State(jnp.zeros((), jnp.int32), start.params, start.stats, optimizer, memory)

        def step(key: Array, state: State, parents: Parents, batch: Batch) -> tuple[State, Metrics]:
            ctx = StepContext(key, state.step, state.memory, parents)
            share = optimizers.factor(method.schedule, state.step, steps, method.warmup_steps)
            state, metrics = method.update(task, state, batch, ctx, method.lr * share)
            return state._replace(step=ctx.step + 1), metrics

        def readout(state: State, parents: Parents) -> Model:
            return method.read_out(task, state, parents)

        learner = Learner(init, step, readout)
        if self._fine_tuned and self.weight_blend:
            return fine_tuning.blended(learner, self._fine_tuned, self.weight_blend)
        return learner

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
        state = self.apply(state._replace(stats=stats_after(loss, state)), grads, lr, optimizer)
        return state._replace(memory=loss.memory), {"loss": loss.value, **(loss.metrics or {})}

    def apply(self, state: State, grads: Tree, lr: Array | float, optimizer: str | None = None) -> State:
        """The weights and the optimiser after one update."""
        descend: Callable[..., Any] = lora.descend if self.lora_rank else optimizers.descend
        if optimizer is None:
            params, moved = descend(_optimizer(self), state.optimizer, state.params, grads, lr)
            return state._replace(params=params, optimizer=moved)
        named = _optimizer(self, optimizer)
        params, moved = descend(named, state.optimizer[optimizer], state.params, grads, lr)
        return state._replace(params=params, optimizer=state.optimizer | {optimizer: moved})

    def gradient(
        self, objective: Objective, task: Task, state: State, batch: Batch, ctx: StepContext
    ) -> tuple[Tree, Loss]:
        net_key, loss_key = jax.random.split(ctx.key)
        ctx = ctx._replace(key=loss_key, parents=jax.lax.stop_gradient(ctx.parents))

        def value(params: Tree) -> tuple[Array, Loss]:
            model = self.model(task, optimizers.stop_gradient(params, self.frozen), state.stats, ctx.parents)
            loss = objective(network_of(self, model, net_key), batch, ctx)
            return loss.value, loss

        return jax.grad(value, has_aux=True)(state.params)

    @property
    def _fine_tuned(self) -> FineTuned | None:
        return None

    def _counted(self, task: Task) -> Self:
        """The same run, with its length and milestones in steps."""
        return self


def direction(method: Gradient) -> optax.GradientTransformation:
    """The optimiser that a method's settings describe, before its learning rate."""
    plain = optimizers.direction(method.optimizer, method.weight_decay)
    return optimizers.scale_each(optimizers.freeze(plain, method.frozen), method.rate)


def _optimizer(method: Gradient, name: str | None = None) -> optax.GradientTransformation:
    optimizer = method.optimizers()[name] if name else direction(method)
    if method._fine_tuned and method.layer_decay is not None:
        return fine_tuning.layer_decayed(optimizer, method._fine_tuned, method.layer_decay)
    return optimizer


def initial_optimizer(method: Gradient, params: Tree) -> optax.OptState:
    def init(optimizer: optax.GradientTransformation) -> optax.OptState:
        if not (method._fine_tuned and method.lora_rank):
            return optimizer.init(params)
        key = jax.random.key(np.uint32(method.replica))
        return lora.init(optimizer, params, method._fine_tuned.parts(params), method.lora_rank, key)

    return {name: init(_optimizer(method, name)) for name in method.optimizers()} or init(_optimizer(method))


def _check_fine_tuning(method: Gradient, task: Task) -> None:
    tuned = method._fine_tuned
    method.require(
        tuned is not None,
        "fine-tunes no backbone, so it takes no lora_rank, layer_decay or weight_blend. If it has a "
        "base, set base.NAME",
    )
    assert tuned is not None
    method.require(
        not method.lora_rank or get_backbone(tuned.backbone).patch > 1,
        f"has LoRA only for transformers, and {tuned.backbone} is none",
    )
    method.require(
        not method.weight_blend or tuned.parent in method.parents(task),
        "has no pretrained weights to blend with",
    )


def frozen_blocks(method: Gradient, spec: Spec) -> dict[str, int]:
    """How many leading blocks of each backbone never change, for those that have any."""
    counts = {}
    for part in spec.depths:
        frozen = [method.frozen((part, block)) for block in get_backbone(spec.towers[part]).blocks]
        if frozen[0]:
            counts[part] = [*frozen, False].index(False)
    return counts


def network_of(method: Gradient, model: Model, key: Array) -> Network:
    """The model in training mode. Its frozen blocks run as at inference."""
    return Network(
        model,
        key,
        train_bn=method.batch_norm == "train",
        dropout=getattr(method, "dropout", 0.0),
        frozen_blocks=tuple(frozen_blocks(method, model.spec).items()),
        remat=method.remat,
    )


def stats_after(loss: Loss, state: State) -> Tree:
    return {part: loss.net.model.stats[part] for part in state.stats}


def pretrained(role: str, backbone: str, weights: str) -> dict[str, Pretrained]:
    """The parent that a `weights` setting asks for: "default", "none", a hub id or a file."""
    source = {"default": get_backbone(backbone).weights, "none": None}.get(weights, weights)
    return {} if source is None else {role: Pretrained(backbone, source)}


def initial_backbone(key: Array, backbone: str, task: Task, loaded: Weights | None) -> Weights:
    return loaded or Weights(*get_backbone(backbone).init(key, task.image_size))
