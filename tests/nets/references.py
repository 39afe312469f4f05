"""What PyTorch computes, recorded so that the tests need no PyTorch.

To record it again, with the `torch` extra installed: python -m tests.nets.references
"""

import argparse
import collections
import json
import pathlib
import shutil
import tempfile
import zlib

import numpy as np

from dgjax.weights import port

FOLDER = pathlib.Path(__file__).with_name("recorded")


def noise(name, shape):
    """The same normal numbers on every NumPy, as its legacy generator is frozen. Long arrays repeat."""
    return np.resize(np.random.RandomState(zlib.crc32(name.encode())).randn(100_003).astype("f"), shape)


IMAGES = {
    "resnet18": noise("images", (3, 75, 75, 3)),
    "resnet50": noise("images", (3, 75, 75, 3)),
    # Maps of 2 × 7 reach the adaptive pooling, which has to stretch one side and shrink the other.
    "alexnet": noise("images", (2, 100, 260, 3)),
    # Neither size is that of the stored position embeddings.
    "dinov2_small": noise("images", (2, 70, 70, 3)),
    "dinov2_small_concat": noise("images", (2, 70, 70, 3)),
    "dinov2_base_concat": noise("images", (2, 70, 70, 3)),
    "dinov2_large_concat": noise("images", (2, 70, 70, 3)),
    "vit_b16": noise("images", (2, 48, 48, 3)),
    "siglip_b16": noise("images", (2, 48, 48, 3)),
    "unet": noise("images", (3, 22, 20, 3)),
}


def recorded(name):
    with np.load(FOLDER / "activations.npz") as arrays:
        return arrays[name]


def formula(name, shape):
    if len(shape) > 1:
        return noise(name, shape) * np.float32(np.sqrt(2 / np.prod(shape[1:])))
    positive = name.endswith(("weight", "running_var"))
    return np.asarray(0.1 * noise(name, shape) + positive)


def formula_weights(network):
    """A state dict with PyTorch's own names and shapes, and values that depend on the name alone."""
    shapes = json.loads((FOLDER / f"{network}.json").read_text())
    return {name: formula(name, shape) for name, shape in shapes.items()}


def ported(backbone, tensors, source):
    return port.find(port.network_of(backbone), tensors, source, backbone).weights


def assert_close(found, expected, tolerance=1e-4):
    """Relative to the largest value."""
    np.testing.assert_allclose(found, expected, atol=tolerance * abs(expected).max(), rtol=0, strict=True)


def record():
    import timm
    import torch
    import torchvision
    import transformers

    from benchmarks.torch_unet import UNet

    def with_formula_weights(name, model):
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        (FOLDER / f"{name}.json").write_text(json.dumps(shapes) + "\n")
        model.load_state_dict({key: torch.tensor(value) for key, value in formula_weights(name).items()})
        return model

    x = {name: torch.tensor(images).permute(0, 3, 1, 2) for name, images in IMAGES.items()}
    found = {}
    for name in ("resnet18.tv_in1k", "resnet50.tv_in1k"):
        model = timm.create_model(name, pretrained=True, num_classes=0)
        found[name] = model.eval()(x["resnet18"])

    for depth in (18, 50):
        model = transformers.ResNetModel.from_pretrained(f"microsoft/resnet-{depth}")
        found[f"microsoft/resnet-{depth}"] = model.eval()(x["resnet18"]).pooler_output.flatten(1)

    for size in ("large", "base", "small"):
        dinov2 = transformers.Dinov2Model.from_pretrained(f"facebook/dinov2-{size}")
        tokens = dinov2(x[f"dinov2_{size}_concat"]).last_hidden_state.detach()
        found[f"dinov2_{size}_concat"] = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    found["dinov2_small"] = tokens[:, 0]
    vit = transformers.ViTModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False)
    found["vit_b16"] = vit(x["vit_b16"], interpolate_pos_encoding=True).last_hidden_state[:, 0]
    siglip = transformers.SiglipVisionModel.from_pretrained("google/siglip-base-patch16-224")
    found["siglip_b16"] = siglip(x["siglip_b16"], interpolate_pos_encoding=True).pooler_output

    tokens = with_formula_weights("dinov2_small_concat", dinov2)(x["dinov2_small_concat"]).last_hidden_state
    found["dinov2_small_concat.formula"] = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    siglip = with_formula_weights("siglip_b16", siglip)
    found["siglip_b16.formula"] = siglip(x["siglip_b16"], interpolate_pos_encoding=True).pooler_output

    resnet = with_formula_weights("resnet18", torchvision.models.resnet18()).eval()
    resnet.fc = torch.nn.Identity()
    found["resnet18"] = resnet(x["resnet18"])
    found["resnet18"].square().sum().backward()
    found["resnet18.stem_gradient"] = resnet.conv1.weight.grad.permute(2, 3, 1, 0)[..., :4]
    found["resnet18.scale_gradient"] = resnet.layer1[0].bn1.weight.grad

    alexnet = with_formula_weights("alexnet", torchvision.models.alexnet()).eval()
    alexnet.classifier[6] = torch.nn.Identity()
    found["alexnet"] = alexnet(x["alexnet"])

    unet = with_formula_weights("unet", UNet(4, 2))
    found["unet.frozen"] = unet.eval()(x["unet"]).permute(0, 2, 3, 1).detach()
    found["unet"] = unet.train()(x["unet"].requires_grad_()).permute(0, 2, 3, 1)
    found["unet"].square().sum().backward()
    found["unet.gradient"] = x["unet"].grad.permute(0, 2, 3, 1)
    found["unet.mean"], found["unet.var"] = unet["down2"].bn2.running_mean, unet["down2"].bn2.running_var
    np.savez_compressed(FOLDER / "activations.npz", **{k: v.detach().numpy() for k, v in found.items()})
    record_checkpoints()
    record_lightning()


def record_checkpoints():
    import torch

    tensors = torch.nn.Module().state_dict()
    grid = torch.arange(12.0).reshape(3, 4)
    tensors.update(grid=grid, view=grid.T[1:], half=grid.half(), brain=grid.bfloat16(), count=torch.tensor(7))
    tensors.update(parameter=torch.nn.Parameter(grid + 1))
    torch.save(tensors, FOLDER / "zip.pth")
    torch.save(tensors, FOLDER / "legacy.pth", _use_new_zipfile_serialization=False)

    network = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
    network.load_state_dict({"0.weight": torch.tensor([[1.0, 2.0]])})
    optimiser = torch.optim.Adam(network.parameters(), lr=0)
    network(torch.ones(2)).backward()
    optimiser.step()
    checkpoint = {
        "state_dict": network.state_dict(),
        "whole": network,
        "optimizer": optimiser.state_dict(),
        "lr_schedulers": [torch.optim.lr_scheduler.MultiStepLR(optimiser, [5]).state_dict()],
        "args": argparse.Namespace(root=pathlib.Path("data"), class_names=np.array(["cat", "chien à poils"])),
        "idx_to_class": {np.int64(i): name for i, name in enumerate(np.array(["cat", "dog"]))},
        "others": [{1}, frozenset([2]), collections.deque([3]), torch.device("cpu"), np.float64(0.5), b"x"],
    }
    for protocol in (2, 5):
        torch.save(checkpoint, FOLDER / f"checkpoint{protocol}.pth", pickle_protocol=protocol)
    torch.save(checkpoint, FOLDER / "checkpoint_legacy.pth", _use_new_zipfile_serialization=False)


def record_lightning():
    """A real checkpoint, whose callbacks hold the absolute paths of the run."""
    import lightning
    import torch
    import torchvision

    class Classifier(lightning.LightningModule):
        def __init__(self, class_names, image_size, data_dir):
            super().__init__()
            self.save_hyperparameters()
            self.net = torchvision.models.DenseNet(2, (1,), 4, num_classes=2)

        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("train/loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    batches = torch.utils.data.DataLoader([(torch.rand(3, 40, 40), i) for i in (0, 1)], 2)
    with tempfile.TemporaryDirectory(prefix="private-") as folder:
        keeper = lightning.pytorch.callbacks.ModelCheckpoint(folder, monitor="train/loss", save_top_k=2)
        trainer = lightning.Trainer(max_epochs=2, callbacks=[keeper], logger=False, accelerator="cpu")
        trainer.fit(Classifier(["cat", "dog"], 40, folder), batches)
        shutil.copy(keeper.best_model_path, FOLDER / "lightning.ckpt")


if __name__ == "__main__":
    record()
