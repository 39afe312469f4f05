"""The same training in eager PyTorch: channels-last, autocast, cuDNN's tuning, fused SGD, a DataLoader.

It does not log, so its host never waits for the device. PyTorch is imported only where it runs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.accelerator.timing import WORKERS, Trainer


@dataclass(frozen=True)
class Work:
    algorithm: str
    backbone: str  # the one that trains
    groups: tuple[tuple[str, ...], ...]  # the folders pooled in each part of a batch
    batch_size: int
    image_size: int
    classes: int
    augmentation: dict[str, float] | None


def trainer(work: Work) -> Trainer:
    import torch

    cuda = torch.cuda.is_available()
    device = "cuda" if cuda else "cpu"
    torch.backends.cudnn.benchmark = True
    networks, loss = _method(work)
    networks.to(device, memory_format=torch.channels_last)
    trained = [weight for weight in networks.parameters() if weight.requires_grad]
    sgd = torch.optim.SGD(trained, 1e-4, 0.9, weight_decay=1e-4, nesterov=True, fused=True)
    half = cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    loader = _loader(work, cuda)

    def batches() -> Iterator[Any]:
        for batch in loader:
            x, y = (array.to(device, non_blocking=True) for array in batch)
            yield x.contiguous(memory_format=torch.channels_last), y

    def step(batch: Any) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=half):
            value = loss(*batch)
        sgd.zero_grad()
        value.backward()
        sgd.step()

    if not cuda:
        return Trainer(batches, step, lambda: None, lambda: None)
    return Trainer(batches, step, torch.cuda.synchronize, torch.cuda.max_memory_allocated)


def _method(work: Work) -> tuple[Any, Callable[[Any, Any], Any]]:
    """The networks, and the loss of a batch whose groups follow one another."""
    import timm
    import torch
    from torch.nn.functional import cross_entropy, mse_loss

    from benchmarks.torch_unet import UNet

    def create(name: str = "resnet18", outputs: int = work.classes) -> Any:
        options = {"zero_init_last": False} if name.startswith("resnet") else {}
        return timm.create_model(name, num_classes=outputs, **options)

    def frozen(network: Any) -> Any:
        return network.eval().requires_grad_(False)

    def negative_entropy(logits: Any) -> Any:
        return (logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()

    def erm(x: Any, y: Any) -> Any:
        return cross_entropy(nets[0](x), y)

    def dispel(x: Any, y: Any) -> Any:
        generator, encoder, head = nets
        z = encoder(x)
        a = generator(x).float()
        mask = torch.sigmoid((torch.logit(torch.rand_like(a), 1e-6) - a) / 0.1)
        return cross_entropy(head(mask * z), head(z).softmax(-1))

    def stage_1(x: Any, y: Any) -> Any:
        own, others = nets[0](x).chunk(2)
        return cross_entropy(own, y[: len(own)]) + negative_entropy(others)

    def stage_2(x: Any, y: Any) -> Any:
        mapper, classifier, *specific = nets
        total = 0
        for f, images, labels in zip(specific, x.chunk(len(specific)), y.chunk(len(specific)), strict=True):
            mapped = mapper(images)
            penalties = 0.01 * negative_entropy(f(mapped)) + 0.1 * mse_loss(mapped, images)
            total = total + cross_entropy(classifier(mapped), labels) + penalties
        return total

    match work.algorithm:
        case "erm":
            loss = erm
            nets = [create(work.backbone)]
        case "dispel":
            base = [frozen(create(outputs=0)), frozen(torch.nn.Linear(512, work.classes))]
            loss = dispel
            nets = [create(work.backbone, 512), *base]
        case "domain_specific":
            loss = stage_1
            nets = [create().eval()]
        case _:
            loss = stage_2
            nets = [UNet(), create(), *(frozen(create()) for _ in work.groups)]
    return torch.nn.ModuleList(nets), loss


def _loader(work: Work, pinned: bool) -> Any:
    import torch
    from torch.utils import data
    from torchvision import datasets, transforms

    size = work.image_size
    steps = [transforms.Resize((work.image_size, work.image_size))]
    if augmentation := work.augmentation:
        jitter = transforms.ColorJitter(*[augmentation["strength"]] * 3, augmentation["hue"])
        steps = [
            transforms.RandomResizedCrop(size, scale=(augmentation["area"], 1.0)),
            transforms.RandomHorizontalFlip(augmentation["flip"]),
            transforms.RandomApply([jitter], augmentation["jitter"]),
            transforms.RandomGrayscale(augmentation["grey"]),
        ]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    transform = transforms.Compose([*steps, transforms.ToTensor(), normalise])
    pools = [data.ConcatDataset([datasets.ImageFolder(f, transform) for f in group]) for group in work.groups]
    images = data.ConcatDataset(pools)

    def draws() -> Iterator[list[int]]:
        spans = list(zip([0, *images.cumulative_sizes], images.cumulative_sizes, strict=False))
        while True:
            yield torch.cat([torch.randint(*span, (work.batch_size,)) for span in spans]).tolist()

    return data.DataLoader(
        images, batch_sampler=draws(), num_workers=WORKERS, pin_memory=pinned, multiprocessing_context="fork"
    )
