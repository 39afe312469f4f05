"""The host's share of an augmented training batch, and whether a larger data set slows a step."""

import itertools
import os
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.measure import Row, Work
from benchmarks.photos import photos

IMAGES = 420
BATCH = 96
STEPS = 4
EPOCH = 35  # batches in the training part of ten times the images


def dgjax_host(with_device: bool) -> Work:
    """One thread, once every image has been seen. The device then crops and jitters."""
    import jax

    from dgjax import load_data
    from dgjax.algorithms import ERM
    from dgjax.data.batches import Reader, training_batches
    from dgjax.data.pixels.augment import AUGMENTATIONS
    from dgjax.training.keys.graph import task_of
    from dgjax.training.step.steps import to_batch

    sources = load_data(photos(IMAGES)).sources
    read = Reader(224, "squash", AUGMENTATIONS["domainbed"])
    plan = ERM().plan(task_of(sources))
    step = itertools.count()
    batches = training_batches(sources.train, plan.groups, read, steps=10**6, batch_size=BATCH // 3, seed=0)
    for images in sources.train:
        for index in range(len(images)):
            read(images, index)
    augment = jax.jit(lambda rows: to_batch(jax.random.key(0), rows, plan, 224))
    return lambda: jax.block_until_ready((augment if with_device else jax.device_put)(batches[next(step)]))


def dgjax_feed(disk_megabytes: int) -> Work:
    """Batches up to the device, after the first epoch over a set that is ten times the memory cache."""
    os.environ.update(DGJAX_PIXEL_CACHE_MB="50", DGJAX_PIXEL_DISK_MB=str(disk_megabytes))
    import jax

    from dgjax import load_data
    from dgjax.algorithms import ERM
    from dgjax.training.feeding.feed import Feed
    from dgjax.training.keys.graph import task_of

    sources = load_data(photos(10 * IMAGES)).sources
    batches = Feed(sources, ERM(replacement=False).plan(task_of(sources)), 0, None).batches(0)

    def work() -> None:
        for batch in itertools.islice(batches, EPOCH):
            jax.block_until_ready(batch)

    work()
    return work


def dgjax_dense(room: int, copied: bool = False) -> Work:
    """ERM's batches for a device with `room` spare bytes. With none, images come one by one.

    They end on the host unless `copied`: a CPU device copies each batch again, on the same cores.
    """
    import jax

    from dgjax import load_data
    from dgjax.algorithms import ERM
    from dgjax.runtime import devices
    from dgjax.training.feeding.feed import Feed
    from dgjax.training.keys.graph import task_of

    if not copied:
        mock.patch.object(devices, "assemble", lambda rows: rows).start()
    sources = load_data(photos(10 * IMAGES)).sources
    feed = Feed(sources, ERM().plan(task_of(sources)), 0, None)
    batches = feed.dense_batches(0, room) or feed.batches(0)

    def work() -> None:
        for batch in itertools.islice(batches, 4 * EPOCH):
            jax.block_until_ready(batch)

    return work


def torchvision_host() -> Work:
    """DomainBed's transform, as one of its loader's workers runs it."""
    import torch
    from torchvision import datasets, transforms

    torch.set_num_threads(1)
    augmentation = [
        transforms.RandomResizedCrop(224, scale=(0.7, 1.0)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
        transforms.RandomGrayscale(),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    folder = datasets.ImageFolder(photos(IMAGES), transforms.Compose(augmentation))
    return lambda: torch.stack([folder[int(i)][0] for i in torch.randint(len(folder), (BATCH,))])


def dgjax_steps(count: int, backbone: str = "resnet18", size: int = 112) -> Work:
    """ResNet-18 at 112 px through the real pipeline, with a pixel cache that only the smaller set fits."""
    os.environ["DGJAX_PIXEL_CACHE_MB"] = "24"
    import jax

    from dgjax import load_data
    from dgjax.algorithms import ERM
    from dgjax.cli import process
    from dgjax.runtime import devices
    from dgjax.training.feeding.feed import Feed
    from dgjax.training.keys.graph import task_of
    from dgjax.training.step.programs import Program

    process.keep_compilations()
    sources = load_data(photos(count), image_size=size).sources
    erm = ERM(backbone=backbone, weights="none", batch_size=16)
    task = task_of(sources)
    plan = erm.plan(task)
    program = Program(erm, task, plan, devices.replicated())
    state: Any = program.initial_state(jax.random.key(0), {})
    key = devices.replicate(jax.random.key_data(jax.random.key(0)))
    batches = Feed(sources, plan, 0, None).batches(0)
    step, numbers = program.step(key, state, {}, next(batches))

    def work() -> Any:
        nonlocal state
        for batch in itertools.islice(batches, STEPS):
            state, _ = step(key, state, {}, batch, numbers=numbers)
        return jax.block_until_ready(state)

    return work


ROWS = [
    Row(
        "host_224",
        BATCH,
        {
            "dgjax": partial(dgjax_host, False),
            "torchvision": torchvision_host,
            "dgjax, with the device's part": partial(dgjax_host, True),
        },
    ),
    Row(
        "feed_224",
        BATCH * EPOCH,
        {"dgjax": partial(dgjax_feed, 1000), "dgjax, decoding again": partial(dgjax_feed, 0)},
    ),
    Row(
        "dense_224",
        4 * BATCH * EPOCH,
        {
            "dgjax, from a mapped file": partial(dgjax_dense, 1),
            "dgjax, image by image": partial(dgjax_dense, 0),
            "dgjax, on to a CPU device": partial(dgjax_dense, 1, copied=True),
        },
    ),
    Row(
        "ten_times_the_images",
        48 * STEPS,
        {f"dgjax, {count} images": partial(dgjax_steps, count) for count in (10 * IMAGES, IMAGES)},
        repeats=4,
    ),
]
