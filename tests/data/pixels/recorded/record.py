"""Records what torchvision makes of test_augment.py's picture. It needs torchvision, and not dgjax."""

import functools
import itertools
import pathlib

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
picture = Image.fromarray(coarse).resize((40, 30), Image.Resampling.BICUBIC)

torch.manual_seed(0)
crop, jitter = transforms.RandomResizedCrop(8, (0.7, 1)), transforms.ColorJitter(0.3, 0.3, 0.3, 0.3)
recipe = transforms.Compose([crop, transforms.RandomHorizontalFlip(), jitter, transforms.RandomGrayscale()])
draws = np.stack([recipe(picture) for _ in range(20_000)]) / 255

steps = [
    lambda image: functional.adjust_brightness(image, 1.3),
    lambda image: functional.adjust_contrast(image, 0.7),
    lambda image: functional.adjust_saturation(image, 1.25),
    lambda image: functional.adjust_hue(image, -0.27),
]
planes = functional.to_tensor(picture)[:, ::5, ::5]
jittered = [
    functools.reduce(lambda image, step: step(image), order, planes)
    for order in itertools.permutations(steps)
]

np.savez_compressed(
    pathlib.Path(__file__).with_name("torchvision.npz"),
    picture=picture,
    mean=draws.mean(0),
    std=draws.std(0),
    jittered=np.stack(jittered),
)
