"""A training step (forward, backward and Adam) and inference, on random images already on the device.

A backbone has a linear head and a cross-entropy loss. A U-Net reconstructs its input.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Row, Work

CLASSES = 7
RATE = 5e-5
# timm's names for the transformers, whose only convolution is the first layer.
TIMM = {"dinov2_small_concat": "vit_small_patch14_dinov2", "siglip_b16": "vit_base_patch16_siglip_224"}
# These have their pretrained weights. With random ones, their activations fade into slow denormal numbers.
FAMILIES = {
    "densenet121": "densenet121.ra_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "efficientnetv2_b0": "tf_efficientnetv2_b0.in1k",
    "convnext_atto": "convnext_atto.d2_in1k",
    "convnext_tiny": "convnext_tiny.fb_in1k",
    "mobilenetv3_small": "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large": "mobilenetv3_large_100.ra_in1k",
}
ALSO_BFLOAT16 = ("train_resnet18_112", "infer_resnet18_224", "infer_dinov2_small_224", "infer_siglip_224")


@dataclass(frozen=True)
class Job:
    network: str | tuple[int, int]
    """A backbone's name, or a U-Net's width and depth."""
    size: int
    batch: int
    train: bool = True
    train_bn: bool = False
    gpu: bool = False

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return _normal((self.batch, self.size, self.size, 3)), np.arange(self.batch) % CLASSES


def _normal(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def _jax_network(job: Job) -> tuple[Any, Any, Any]:
    """`forward(params, stats, x)`, params and stats."""
    import jax

    from dgjax.nets.backbones import get_backbone
    from dgjax.nets.unet import UNet
    from dgjax.weights import load_weights

    def random(init: Any) -> tuple[Any, Any]:
        """Weights from NumPy, at a scale that keeps activations finite. JAX would take longer to compile."""
        params, stats = jax.eval_shape(init, jax.random.key(0))
        params = jax.tree.map(lambda leaf: _normal(leaf.shape) / math.prod(leaf.shape[:-1]) ** 0.5, params)
        return jax.device_put((params, jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), stats)))

    if not isinstance(job.network, str):
        unet = UNet(*job.network)
        return partial(unet.apply, train_bn=job.train_bn), *random(unet.init)
    if job.network in FAMILIES:
        model = f"timm/{FAMILIES[job.network]}"
        backbone = get_backbone(model)
        params, stats = jax.device_put(load_weights(model, model))
    else:
        backbone = get_backbone(job.network)
        params, stats = random(partial(backbone.init, image_size=job.size))
    head = 0.01 * _normal((backbone.width(job.size), CLASSES)), np.zeros(CLASSES, np.float32)

    def forward(params: Any, stats: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        encoder, (kernel, bias) = params
        if not job.train:
            return backbone.infer(encoder, stats, x) @ kernel + bias, stats
        features, stats = backbone.apply(encoder, stats, x, train_bn=job.train_bn)
        return features @ kernel + bias, stats

    return forward, jax.device_put((params, head)), stats


def with_stock_xla(job: Job) -> Work:
    """dgjax without `nets/cpu.py`."""
    from dgjax.nets import ops

    work = with_dgjax(job)

    def stock() -> None:
        with ops.stock():
            work()

    return stock


def with_dgjax(job: Job, dtype: str = "float32") -> Work:
    import jax
    import optax

    forward, params, stats = _jax_network(job)
    images, labels = jax.device_put(job.data())
    if not job.train:
        infer = jax.jit(lambda params, stats, x: forward(params, stats, x.astype(dtype))[0])
        return lambda: infer(params, stats, images).block_until_ready()

    def loss(params: Any, stats: Any, x: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
        y, stats = forward(params, stats, x.astype("bfloat16" if job.gpu else dtype))
        errors = (y - x) ** 2 if y.ndim == 4 else optax.softmax_cross_entropy_with_integer_labels(y, labels)
        return errors.mean(), stats

    def update(params: Any, stats: Any, moments: Any, *batch: jax.Array) -> list[Any]:
        gradients, stats = jax.grad(loss, has_aux=True)(params, stats, *batch)
        updates, moments = adam.update(gradients, moments)
        return [optax.apply_updates(params, updates), stats, moments]

    adam = optax.adam(RATE)
    step = jax.jit(update, donate_argnums=(0, 1, 2))
    state = [params, stats, jax.jit(adam.init)(params)]

    def work() -> None:
        state[:] = jax.block_until_ready(step(*state, images, labels))

    return work


def with_torch(job: Job, channels_last: bool) -> Work:
    import timm
    import torch
    from torch.nn import functional

    from benchmarks.torch_unet import UNet

    torch.backends.cudnn.benchmark = True
    device = "cuda" if job.gpu else "cpu"
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if job.network in TIMM:
        model = timm.create_model(TIMM[job.network], num_classes=CLASSES, img_size=job.size)
    elif job.network in FAMILIES:
        model = timm.create_model(FAMILIES[job.network], pretrained=True, num_classes=CLASSES)
    elif isinstance(job.network, str):
        model = timm.create_model(job.network, num_classes=CLASSES, zero_init_last=False)
    else:
        model = UNet(*job.network)
    model = model.to(device, memory_format=layout).train(job.train_bn)
    x, labels = (torch.from_numpy(array).to(device) for array in job.data())
    x = x.permute(0, 3, 1, 2).contiguous(memory_format=layout)
    if not job.train:
        return torch.inference_mode()(lambda: model(x))
    adam = torch.optim.Adam(model.parameters(), RATE)

    def work() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=job.gpu):
            y = model(x)
            loss = functional.mse_loss(y, x) if y.ndim == 4 else functional.cross_entropy(y, labels)
        adam.zero_grad()
        loss.backward()
        adam.step()
        if job.gpu:
            torch.cuda.synchronize()

    return work


def _row(name: str, job: Job) -> Row:
    sides = {"dgjax": partial(with_dgjax, job), "torch channels_last": partial(with_torch, job, True)}
    if job.network in FAMILIES:
        return Row(name, job.batch, sides, device="gpu" if job.gpu else "cpu", repeats=30 if job.gpu else 6)
    if job.train and not job.gpu:
        sides["torch default"] = partial(with_torch, job, False)
    if not job.gpu and job.network not in TIMM:
        sides["stock XLA"] = partial(with_stock_xla, job)
    if name in ALSO_BFLOAT16:
        sides["dgjax in bfloat16"] = partial(with_dgjax, job, "bfloat16")
    return Row(name, job.batch, sides, device="gpu" if job.gpu else "cpu", repeats=30 if job.gpu else 6)


ROWS = [
    _row("train_resnet18_112", Job("resnet18", 112, 48)),
    _row("train_resnet18_112_bn", Job("resnet18", 112, 48, train_bn=True)),
    _row("train_resnet18_224", Job("resnet18", 224, 12)),
    _row("train_resnet50_224", Job("resnet50", 224, 6)),
    _row("train_unet_112", Job((64, 4), 112, 4, train_bn=True)),
    _row("train_narrow_unet_112", Job((8, 3), 112, 30, train_bn=True)),
    _row("infer_resnet18_112", Job("resnet18", 112, 64, train=False)),
    _row("infer_resnet18_224", Job("resnet18", 224, 32, train=False)),
    _row("infer_resnet50_224", Job("resnet50", 224, 16, train=False)),
    _row("infer_dinov2_small_224", Job("dinov2_small_concat", 224, 4, train=False)),
    _row("infer_siglip_224", Job("siglip_b16", 224, 4, train=False)),
    *(_row(f"train_{name}_112", Job(name, 112, 32)) for name in FAMILIES),
    *(
        _row(f"train_{name}_112_bn", Job(name, 112, 32, train_bn=True))
        for name in FAMILIES
        if "convnext" not in name
    ),
    *(_row(f"infer_{name}_224", Job(name, 224, 16, train=False)) for name in FAMILIES),
    _row("gpu_train_resnet50_224", Job("resnet50", 224, 96, gpu=True)),
    Row(
        "huge_pages",
        48,
        dict.fromkeys(("dgjax", "dgjax without them"), partial(with_dgjax, Job("resnet18", 112, 48))),
        device="cpu",
        repeats=20,
        environments={"dgjax without them": {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}},
    ),
]
