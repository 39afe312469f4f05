"""A whole DISPEL stage from image files: ResNet-18 as encoder and as trained generator, one validation.

dgjax's time includes caching the encoder's features, tracing and saving. Its first call also compiles.
"""

import os
import shutil
import tempfile
from typing import Any

from benchmarks.measure import Row, Work
from benchmarks.photos import CLASSES, photos

IMAGES = 420
SIZE = 112
STEPS = 60
BATCH = 32
TAU = 0.1


def dgjax_stage() -> Work:
    source = photos(IMAGES)
    scratch = tempfile.TemporaryDirectory()
    os.environ["DGJAX_CACHE"] = scratch.name
    import dgjax
    from dgjax.algorithms import DISPEL, ERM
    from dgjax.data.pixels import cache
    from dgjax.runtime.console import log

    log.setLevel("WARNING")
    data = dgjax.load_data(source, image_size=SIZE)
    base = dgjax.fit(ERM(backbone="resnet18", weights="none", steps=1, batch_size=2), data, scratch.name)
    dispel = DISPEL(base=base, generator="resnet18", generator_weights="none", steps=STEPS, batch_size=BATCH)

    def work() -> None:
        cache.cache.cache_clear()
        for made in ("features", "stages"):
            shutil.rmtree(os.path.join(scratch.name, made), ignore_errors=True)
        dgjax.fit(dispel, data, scratch.name)

    return work


def torch_stage() -> Work:
    import timm
    import torch
    from torch.nn import functional
    from torch.utils import data
    from torchvision import datasets, transforms

    device = "cuda" if torch.cuda.is_available() else "cpu"
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    plain = transforms.Compose([transforms.Resize((SIZE, SIZE)), transforms.ToTensor(), normalise])
    train, validation = data.random_split(datasets.ImageFolder(photos(IMAGES), plain), [0.8, 0.2])
    encoder = timm.create_model("resnet18", num_classes=0).to(device).eval().requires_grad_(False)
    head = torch.nn.Linear(512, CLASSES).to(device).requires_grad_(False)

    def work() -> Any:
        generator = timm.create_model("resnet18", num_classes=512).to(device)
        sgd = torch.optim.SGD(generator.parameters(), 1e-3, 0.9, weight_decay=5e-4, nesterov=True)
        sampler = data.RandomSampler(train, replacement=True, num_samples=STEPS * BATCH)
        for x, _ in data.DataLoader(train, BATCH, sampler=sampler):
            z = encoder(x.to(device))
            a = generator(x.to(device))
            mask = torch.sigmoid((torch.logit(torch.rand_like(a), 1e-6) - a) / TAU)
            sgd.zero_grad()
            functional.cross_entropy(head(mask * z), head(z).softmax(-1)).backward()
            sgd.step()
        generator.eval()
        with torch.no_grad():
            batches = (x.to(device) for x, _ in data.DataLoader(validation, BATCH))
            return [head(torch.sigmoid(-generator(x)) * encoder(x)).cpu() for x in batches]

    return work


ROWS = [
    Row("dispel_stage", STEPS * BATCH, {"dgjax": dgjax_stage, "PyTorch": torch_stage}, warm_up=0, repeats=2)
]
