"""A whole sweep, from command to table: ERM on ResNet-18, with each domain unseen in turn, at three rates.

PyTorch has a process for each run, as DomainBed does. Both sides start with nothing cached.
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

from benchmarks.measure import Row, Work
from benchmarks.photos import DOMAINS, photos

IMAGES = 420
SIZE = 112
STEPS = 40
BATCH = 16  # from each of two sources
RATES = 1e-4, 3e-4, 1e-3
ROOT = pathlib.Path(__file__).parents[2]


def dgjax_sweep() -> Work:
    settings = dict(weights="none", steps=STEPS, eval_every=STEPS, batch_size=BATCH)
    command = [sys.executable, "-m", "dgjax.main", "sweep", "--config=configs/folder.py:cpu,algorithm=erm"]
    command += [
        f"--config.data.root={photos(IMAGES)}",
        "--seeds=0",
        f"--grid=algorithm.lr={','.join(map(str, RATES))}",
    ]
    command += [f"--config.algorithm.{name}={value}" for name, value in settings.items()]

    def work() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            cold = os.environ | {"DGJAX_CACHE": scratch}
            subprocess.run(
                [*command, f"--workdir={scratch}"], env=cold, cwd=ROOT, check=True, capture_output=True
            )

    return work


def torch_sweep() -> Work:
    root = str(photos(IMAGES))
    return lambda: [torch_process(root=root, target=target, lr=lr) for target in DOMAINS for lr in RATES]


def torch_process(**settings: object) -> object:
    command = [sys.executable, "-m", __name__, json.dumps(settings)]
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True)


def torch_run(
    root: str, target: str, lr: float, weight_decay: float = 0, steps: int = STEPS, eval_every: int = STEPS
) -> None:
    """Trains, validates on the sources now and then, and at the end scores the target and saves the model."""
    import timm
    import torch
    from torch.utils import data
    from torchvision import datasets, transforms

    tensor = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    plain = transforms.Compose([transforms.Resize((SIZE, SIZE)), *tensor])
    changes = [transforms.RandomResizedCrop(SIZE, (0.7, 1.0)), transforms.RandomHorizontalFlip()]
    changes += [transforms.ColorJitter(0.3, 0.3, 0.3, 0.3), transforms.RandomGrayscale()]
    folders = {path.name: datasets.ImageFolder(path, plain) for path in pathlib.Path(root).glob("*/")}
    loaders = []
    validation = []
    for folder in (folder for domain, folder in folders.items() if domain != target):
        train, held = data.random_split(folder, [0.8, 0.2])
        validation.append(held)
        augmented = datasets.ImageFolder(folder.root, transforms.Compose(changes + tensor))
        sampler = data.RandomSampler(train, replacement=True, num_samples=steps * BATCH)
        loaders.append(data.DataLoader(data.Subset(augmented, train.indices), BATCH, sampler=sampler))
    layout = torch.channels_last
    net = timm.create_model("resnet18", num_classes=len(folders[target].classes)).to(memory_format=layout)
    adam = torch.optim.Adam(net.parameters(), lr, weight_decay=weight_decay)

    @torch.no_grad()
    def accuracy(images: data.Dataset) -> float:
        net.eval()
        right = (net(x.to(memory_format=layout)).argmax(1) == y for x, y in data.DataLoader(images, 48))
        return float(torch.cat([*right]).float().mean())

    for step, batches in enumerate(zip(*loaders, strict=True), 1):
        x, y = map(torch.cat, zip(*batches, strict=True))
        adam.zero_grad()
        torch.nn.functional.cross_entropy(net.train()(x.to(memory_format=layout)), y).backward()
        adam.step()
        if step % eval_every == 0:
            print([accuracy(images) for images in validation])
    print(accuracy(folders[target]))
    with tempfile.TemporaryFile() as file:
        torch.save(net.state_dict(), file)


TRAINED = len(DOMAINS) * len(RATES) * STEPS * 2 * BATCH
SIDES = {"dgjax": dgjax_sweep, "PyTorch, a process for each run": torch_sweep}
ROWS = [Row("sweep", TRAINED, SIDES, device="cpu", warm_up=0, repeats=1)]

if __name__ == "__main__":
    torch_run(**json.loads(sys.argv[1]))
