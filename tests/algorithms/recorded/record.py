"""DISPEL and both stages of LRDG in PyTorch, in float64, written from the papers' equations.

    python -m tests.algorithms.recorded.record

It imports no algorithm of dgjax, and shares with the tests only `inputs.py`.
"""

import json

import torch
from torch.nn import functional

from benchmarks.torch_unet import UNet
from tests.algorithms.recorded import inputs

torch.set_default_dtype(torch.float64)
MEAN, STD = (torch.tensor(x).reshape(3, 1, 1) for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
ORDER = {4: (2, 3, 1, 0), 2: (1, 0), 1: (0,)}  # PyTorch's axes, in the order that Flax keeps them


class Classifier(torch.nn.Module):
    """The `small` backbone and a dense layer."""

    def __init__(self, outputs, bias, head="head"):
        super().__init__()
        self.head_name, self.head = head, torch.nn.Linear(64, outputs, bias)
        self.blocks = torch.nn.ModuleDict()
        sizes = {"stem": (3, 16, 1), "layer1": (16, 32, 2), "layer2": (32, 32, 1), "layer3": (32, 64, 2)}
        for name, (before, after, stride) in sizes.items():
            conv, norm = torch.nn.Conv2d(before, after, 3, stride, 1, bias=False), torch.nn.BatchNorm2d(after)
            self.blocks[name] = torch.nn.ModuleDict({"conv1": conv, "bn1": norm})

    def embed(self, x):
        for block in self.blocks.values():
            x = block["bn1"](block["conv1"](x)).relu()
        return x.mean((2, 3))

    def forward(self, x):
        return self.head(self.embed(x))

    def parts(self, encoder="encoder"):
        return {encoder: self.blocks, self.head_name: self.head}


def named(parts):
    """Each tensor under its path in dgjax, as a view in dgjax's layout."""
    for part, module in parts.items():
        for name, tensor in module.state_dict().items():
            *path, kind = name.split(".")
            weight = "scale" if tensor.ndim == 1 else "kernel"
            ours = {"weight": weight, "bias": "bias", "running_mean": "mean", "running_var": "var"}
            if kind in ours:
                yield "/".join([part, *path, ours[kind]]), tensor.permute(ORDER[tensor.ndim])


def start(role, parts):
    for name, tensor in named(parts):
        tensor.copy_(torch.tensor(inputs.array(role, name, tensor.shape)))


def train(parts, loss, decay):
    start("trained", parts)
    before = {name: tensor.clone() for name, tensor in named(parts)}
    weights = [weight for module in parts.values() for weight in module.parameters()]
    sgd, losses = torch.optim.SGD(weights, inputs.LR, 0.9, weight_decay=decay, nesterov=True), []
    for images, labels in inputs.batches():
        x = (torch.tensor(images, dtype=torch.float64).permute(1, 0, 4, 2, 3) - MEAN) / STD
        value = loss(x, torch.tensor(labels).T)
        sgd.zero_grad()
        value.backward()
        sgd.step()
        losses.append(value.item())
    changes = {name: inputs.summary(name, (tensor - before[name]).numpy()) for name, tensor in named(parts)}
    return {"losses": losses, "changes": changes}


def frozen(role, bias):
    classifier = Classifier(inputs.CLASSES, bias).eval().requires_grad_(False)
    start(role, classifier.parts())
    return classifier


def entropy(logits):
    p = logits.softmax(-1)
    return -(p * p.log()).sum(-1).mean()


def dispel(hard):
    base, generator = frozen("base", bias=True), Classifier(64, bias=True, head="mask0")
    h, h_prime = map(torch.tensor, inputs.gumbels())

    def loss(x, y):
        x = x.transpose(0, 1).flatten(0, 1)
        z, p = base.embed(x), generator(x).sigmoid()
        keep, drop = (((1 - p).log() + h) / inputs.TAU).exp(), ((p.log() + h_prime) / inputs.TAU).exp()
        target = base.head(z).argmax(-1) if hard else base.head(z).softmax(-1)
        return functional.cross_entropy(base.head(keep / (keep + drop) * z), target)

    return train(generator.parts("generator0"), loss, 5e-4)


def stage_1():
    specific = Classifier(inputs.CLASSES, bias=False).eval()

    def loss(x, y):
        return functional.cross_entropy(specific(x[0]), y[0]) - inputs.LAMBDAS[0] * entropy(specific(x[1]))

    return train(specific.parts(), loss, 1e-4)


def stage_2():
    specific = [frozen(f"specific to {source}", bias=False) for source in inputs.SOURCES]
    mapper, classifier = UNet(4, 1), Classifier(inputs.CLASSES, bias=False)

    def loss(x, y):
        total = 0
        for images, labels, own in zip(x, y, specific, strict=True):
            mapped = mapper(images)
            total += functional.cross_entropy(classifier(mapped), labels)
            total += inputs.LAMBDAS[2] * functional.mse_loss(mapped, images)
            total -= inputs.LAMBDAS[1] * entropy(own(mapped))
        return total

    return train(classifier.parts() | {"mapper": mapper}, loss, 1e-4)


if __name__ == "__main__":
    runs = {"soft": dispel(False), "hard": dispel(True), "stage 1": stage_1(), "stage 2": stage_2()}
    inputs.RECORD.write_text(json.dumps(runs) + "\n")
