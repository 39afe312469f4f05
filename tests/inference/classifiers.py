"""Small classifiers as timm, torchvision and transformers save them, and the probabilities that those give.

To record them again, with the `torch` extra installed: python -m tests.inference.classifiers
"""

import json
import pathlib
import tempfile

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from tests.nets.references import formula, noise

RECORD = pathlib.Path(__file__).with_name("classifiers.json")
LABELS = ["stripes", "bars", "checks"]


def pictures():
    """One that is wide, and one that is tall."""
    return [
        Image.fromarray((128 + 60 * noise(str(shape), (*shape, 3))).clip(0, 255).astype(np.uint8))
        for shape in ((41, 70), (90, 37))
    ]


def weights(shapes):
    """A head too weak for probabilities near 0 and 1, and depthwise kernels that keep the signal alive."""

    def scale(shape):
        if shape[:1] == [len(LABELS)]:
            return 0.1
        return 2.5 if shape[1:] in ([1, 3, 3], [1, 5, 5]) else 1

    return {
        name: np.asarray(np.float32(scale(shape)) * formula(name, shape)) for name, shape in shapes.items()
    }


def write(name, folder):
    """Returns the probabilities."""
    case = json.loads(RECORD.read_text())[name]
    save_file(weights(case["shapes"]), folder / "model.safetensors")
    for file, content in case["files"].items():
        (folder / file).write_text(json.dumps(content))
    return np.array(case["probabilities"])


def shard(folder):
    """Splits a folder's weights in two, as transformers does with a large model's."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: each for name, each in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def family_members():
    """Each as shallow and as narrow as its library allows."""
    import timm
    import torch
    from timm.models import efficientnet as timm_efficientnet
    from torch import nn
    from torchvision import models
    from torchvision.models import convnext, efficientnet

    def densenet():
        return models.DenseNet(4, (2, 1, 1, 1), 8, num_classes=3)

    def torchvision_efficientnet():
        stages, _ = efficientnet._efficientnet_conf("efficientnet_b0", width_mult=0.25, depth_mult=0.25)
        return models.EfficientNet(stages, 0, num_classes=3)

    def torchvision_convnext():
        stages = [convnext.CNBlockConfig(8, 16, 2), convnext.CNBlockConfig(16, None, 1)]
        return models.ConvNeXt(stages, num_classes=3)

    class ConcatPool(nn.Module):
        def forward(self, x):
            return torch.cat([x.amax((2, 3)), x.mean((2, 3))], 1)

    def as_fastai_builds_it():
        body = models.DenseNet(4, (1, 1), 8).features
        hidden = nn.BatchNorm1d(20), nn.Dropout(), nn.Linear(20, 8, bias=False), nn.ReLU()
        last = nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3, bias=False)
        return nn.Sequential(nn.Sequential(body), nn.Sequential(ConcatPool(), nn.Flatten(), *hidden, *last))

    def with_a_tutorials_head():
        network = torchvision_convnext()
        hidden = nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8), nn.ReLU()
        network.classifier[2] = nn.Sequential(*hidden, nn.Linear(8, 3))
        return network

    like_tensorflow = dict(bn_eps=1e-3, pad_type="same", num_classes=3)
    tiny = dict(depths=(1, 2, 1, 1), dims=(8, 8, 16, 16), num_classes=3)
    return {
        "densenet121": densenet,
        "densenet121 fastai": as_fastai_builds_it,
        "efficientnet_b0": torchvision_efficientnet,
        "tf_efficientnetv2_b0": lambda: timm_efficientnet._gen_efficientnetv2_base(
            "tf_efficientnetv2_b0", 0.25, 0.125, **like_tensorflow
        ),
        "mobilenetv3_small_050": lambda: timm.create_model("mobilenetv3_small_050", num_classes=3),
        "mobilenet_v3_small": lambda: models.mobilenet_v3_small(num_classes=3),
        "convnextv2_atto grey": lambda: timm.create_model("convnextv2_atto", in_chans=1, **tiny),
        "convnext_tiny tutorial": with_a_tutorials_head,
    }


def record():
    import timm
    import torch
    import torchvision
    import transformers as hf
    from torchvision import transforms

    def saved(folder):
        shapes = {key: list(value.shape) for key, value in load_file(folder / "model.safetensors").items()}
        save_file(weights(shapes), folder / "model.safetensors", {"format": "pt"})
        return {"shapes": shapes, "files": {f.name: json.loads(f.read_text()) for f in folder.glob("*.json")}}

    def from_transformers(folder, config, processor):
        config.id2label = dict(enumerate(LABELS))
        hf.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
        processor.save_pretrained(folder)
        case, model = saved(folder), hf.AutoModelForImageClassification.from_pretrained(folder)
        return case, model.eval()(**processor(pictures(), return_tensors="pt")).logits

    def from_state_dict(folder, model, transform):
        save_file({k: v.numpy() for k, v in model.state_dict().items()}, folder / "model.safetensors")
        case = saved(folder)
        model.load_state_dict({key: torch.tensor(value) for key, value in weights(case["shapes"]).items()})
        return case, model.eval()(torch.stack([transform(picture) for picture in pictures()]))

    def from_timm(folder):
        model = timm.create_model("vit_tiny_patch16_224", num_classes=3, img_size=32)
        timm.models._hub.save_for_hf(model, folder, {"label_names": LABELS}, safe_serialization=True)
        settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32)}
        return from_state_dict(folder, model, timm.data.create_transform(**settings))

    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    squash = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor(), normalise])
    grey = transforms.Compose(
        [transforms.Grayscale(), *squash.transforms[:2], transforms.Normalize(0.5, 0.25)]
    )
    small = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=8)
    square = {"height": 32, "width": 32}
    makers = {
        "torchvision": lambda at: from_state_dict(at, torchvision.models.resnet18(num_classes=3), squash),
        "timm": from_timm,
        "resnet": lambda at: from_transformers(
            at,
            hf.ResNetConfig(depths=[1, 1, 1, 1]),
            hf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875, resample=3),
        ),
        "vit": lambda at: from_transformers(
            at,
            hf.ViTConfig(**small, image_size=32, intermediate_size=24),
            hf.ViTImageProcessorPil(size=square),
        ),
        "dinov2": lambda at: from_transformers(
            at,
            hf.Dinov2Config(**small, image_size=48),
            hf.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=square),
        ),
        "square_then_crop": lambda at: from_transformers(
            at,
            hf.ViTConfig(**small, image_size=32, intermediate_size=24),
            hf.DeiTImageProcessorPil(size={"height": 39, "width": 39}, crop_size=square, resample=1),
        ),
        "part_of_a_patch": lambda at: from_transformers(
            at,
            hf.SiglipConfig(vision_config=dict(**small, image_size=30, intermediate_size=24)),
            hf.SiglipImageProcessorPil(size={"height": 30, "width": 30}, resample=0),
        ),
        "siglip": lambda at: from_transformers(
            at,
            hf.SiglipConfig(vision_config=dict(**small, image_size=32, intermediate_size=24)),
            hf.SiglipImageProcessorPil(size=square),
        ),
    }
    for name, make in family_members().items():
        transform = grey if "grey" in name else squash
        makers[name] = lambda at, make=make, transform=transform: from_state_dict(at, make(), transform)
    found = {}
    for name, make in makers.items():
        with tempfile.TemporaryDirectory() as folder:
            case, logits = make(pathlib.Path(folder))
        found[name] = case | {"probabilities": logits.softmax(-1).tolist()}
    RECORD.write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    record()
