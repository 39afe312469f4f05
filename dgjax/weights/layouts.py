"""What torchvision, timm and transformers call the tensors of the networks in `dgjax.nets`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dgjax.nets.alexnet import AlexNet
from dgjax.nets.convnext import ConvNeXt
from dgjax.nets.densenet import DenseNet
from dgjax.nets.efficientnet import EfficientNet, MobileNetV3, Unit
from dgjax.nets.families import Network
from dgjax.nets.vit import ViT

Layout = Mapping[str, Any]

# Substitutions, in order, that turn a dotted path of ours into the upstream name.
_LEAVES = {r"\.(kernel|scale)$": ".weight", r"\.(mean|var)$": r".running_\1"}
_RESNET = {r"^stem\.": "", "unit": "", "conv_shortcut": "downsample.0", "bn_shortcut": "downsample.1"}
# As `nn.Sequential(*resnet.children())` and fastai number them.
NUMBERED_RESNET = {
    r"^stem\.conv1": "0",
    r"^stem\.bn1": "1",
    r"^layer(\d)": lambda found: str(int(found[1]) + 3),
    **_RESNET,
}
_TRANSFORMERS_RESNET = {
    r"^stem\.(conv|bn)1": r"embedder.embedder.\1",
    r"^layer(\d)\.unit": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.",
    r"(conv|bn)(\d)": lambda found: f"layer.{int(found[2]) - 1}.{found[1]}",
    r"(conv|bn)_shortcut": r"shortcut.\1",
    r"\.conv\.": ".convolution.",
    r"\.bn\.": ".normalization.",
}
_ALEXNET = {
    "stem.conv": "features.0",
    "layer1.conv": "features.3",
    "layer2.conv": "features.6",
    "layer3.conv": "features.8",
    "layer4.conv": "features.10",
    "dense.dense1": "classifier.1",
    "dense.dense2": "classifier.4",
}
_DENSENET = {
    r"^stem\.(conv|bn)1": r"\g<1>0",
    r"^layer(\d)\.unit(\d+)": lambda found: f"denseblock{found[1]}.denselayer{int(found[2]) + 1}",
    r"^layer(\d)\.transition_": lambda found: f"transition{int(found[1]) - 1}.",
    r"^layer\d\.last_bn": "bn5",
    "bn": "norm",
}
_EARLY_DENSENET = _DENSENET | {r"(denselayer\d+\.[a-z]+)": r"\1."}  # as in CheXNet's files
_TIMM_CONVNEXT = {
    "^stem.conv": "stem.0",
    "^stem.norm": "stem.1",
    r"^layer(\d)": lambda found: f"stages.{int(found[1]) - 1}",
    r"^(stages\.\d)\.norm": r"\1.downsample.0",
    r"^(stages\.\d)\.conv": r"\1.downsample.1",
    "unit": "blocks.",
    "conv": "conv_dw",
    "(fc|grn)": r"mlp.\1",
    "layer_scale": "gamma",
    "^pool": "head",
}
_TORCHVISION_CONVNEXT = {
    "^stem.conv": "0.0",
    "^stem.norm": "0.1",
    r"^layer(\d)\.norm": lambda found: f"{2 * int(found[1]) - 2}.0",
    r"^layer(\d)\.conv": lambda found: f"{2 * int(found[1]) - 2}.1",
    r"^layer(\d)\.unit": lambda found: f"{2 * int(found[1]) - 1}.",
    "^pool.norm": "classifier.0",
    "conv": "block.0",
    "norm": "block.2",
    "fc1": "block.3",
    "fc2": "block.5",
}
_IN_FEATURES = {r"^(?=\d)": "features."}  # for a network that reaches into torchvision's classifier
_UNIT = r"^\w+\.unit(\d+)_(\d+)\.([a-z]+)(\.conv|\.bn|)"
_TRANSFORMER = {
    "^stem.projection": "embeddings.patch_embeddings.projection",
    "^stem": "embeddings",
    r"^layer(\d+)": r"encoder.layer.\1",
    "(query|key|value)": r"attention.attention.\1",
    r"\.out\.": ".attention.output.dense.",
    "^pool.norm": "layernorm",
}
_DINOV2 = _TRANSFORMER | {"fc": "mlp.fc", r"(layer_scale\d)": r"\1.lambda1"}
# A state dict of transformers 5 has other names than the files that it saves.
_DINOV2_IN_MEMORY = _DINOV2 | {
    r"attention\.(q|k|v|o)(uery|ey|alue|utput\.dense)": r"\1_proj",
    r"\.o_": ".attention.o_",
}
_VIT = _TRANSFORMER | {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}
_SIGLIP = {
    "^stem.projection": "embeddings.patch_embedding",
    "^stem.position_embeddings": "embeddings.position_embedding.weight",
    r"^(layer\d+)\.(query|key|value|out)": r"\1.self_attn.\2_proj",
    "(q)uery_|(k)ey_|(v)alue_": r"\1\2\3_",
    r"^(layer\d+)\.norm": r"\1.layer_norm",
    r"^layer(\d+)": r"encoder.layers.\1",
    r"^pool\.norm\.": "post_layernorm.",
    "^pool.norm2": "head.layernorm",
    "^pool.out": "head.attention.out_proj",
    "^pool": "head",
    "fc": "mlp.fc",
}
_CLIP = {
    "^stem.cls_token": "embeddings.class_embedding",
    "^stem.norm": "pre_layrnorm",  # as transformers spells it
    "^pool.projection": "visual_projection",
} | _SIGLIP
TEXT_TOWER = {
    "^words": "embeddings.token_embedding.weight",
    "^positions": "embeddings.position_embedding.weight",
    "^norm": "final_layer_norm",
    **_SIGLIP,
    "^": "text_model.",
    "^text_model.projection": "text_projection",
}
_TIMM_VIT = {
    "^stem.projection": "patch_embed.proj",
    "^stem.position_embeddings": "pos_embed",
    r"^stem\.": "",
    r"^layer(\d+)": r"blocks.\1",
    "(query|key|value)": r"attn.\1",
    r"\.out\.": ".attn.proj.",
    "fc": "mlp.fc",
    r"layer_scale(\d)": r"ls\1.gamma",
    r"^pool\.": "",
}
_TORCHVISION_VIT = {
    "^stem.projection": "conv_proj",
    "^stem.position_embeddings": "encoder.pos_embedding",
    "^stem.cls_token": "class_token",
    r"^layer(\d+)": r"encoder.layers.encoder_layer_\1",
    "(query|key|value)": r"self_attention.\1",
    r"\.out\.": ".self_attention.out_proj.",
    r"norm(\d)": r"ln_\1",
    "fc1": "mlp.0",
    "fc2": "mlp.3",
    "^pool.norm": "encoder.ln",
}
# A state dict of transformers 5 has other names than the files that it saves.
_VIT_IN_MEMORY = {
    "^stem.projection": "embeddings.patch_embeddings.projection",
    "^stem": "embeddings",
    r"^layer(\d+)": r"layers.\1",
    r"\.(q|k|v|o)(uery|ey|alue|ut)\.": r".attention.\1_proj.",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "fc": "mlp.fc",
    "^pool.norm": "layernorm",
}
# What DataParallel, torch.compile, activation checkpointing and a model of two towers put inside names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module|vision_model)\.")
_JOINED = re.compile(r"(.*?)(?:attention\.(?<=head\.attention\.))?(?:qkv\.|in_proj_)(weight|bias)")


def _timm_efficientnet(net: EfficientNet) -> Layout:
    def part(found: re.Match[str]) -> str:
        unit = Unit(*net.stages[int(found[1])][int(found[2])])
        convs = [name for name in ("expand", "depthwise", "project") if getattr(unit, name)]
        names = {
            "expand": "conv_pw" if unit.depthwise else "conv_exp" if unit.project else "conv",
            "depthwise": "conv_dw",
            "squeeze": "se.conv_reduce",
            "excite": "se.conv_expand",
            "project": "conv_pwl" if unit.expand else "conv_pw",
        }
        name = f"bn{convs.index(found[3]) + 1}" if found[4] == ".bn" else names[found[3]]
        return f"blocks.{found[1]}.{found[2]}.{name}"

    last = f"blocks.{len(net.stages)}.0"
    conv, norm = (f"{last}.conv", f"{last}.bn1") if isinstance(net, MobileNetV3) else ("conv_head", "bn2")
    ends = {
        "^stem.first.conv": "conv_stem",
        "^stem.first.bn": "bn1",
        r".*last\.conv": conv,
        r".*last\.bn": norm,
    }
    return {_UNIT: part, **ends, "^pool.hidden": "conv_head"}


def _torchvision_efficientnet(net: EfficientNet) -> Layout:
    """MobileNetV3 numbers its units from 1, and EfficientNet its stages."""
    by_unit = isinstance(net, MobileNetV3)

    def part(found: re.Match[str]) -> str:
        stage, index = int(found[1]), int(found[2])
        parts = [
            name for name, channels in zip(Unit._fields, net.stages[stage][index], strict=True) if channels
        ]
        place = sum(map(len, net.stages[:stage])) + index + 1 if by_unit else f"{stage + 1}.{index}"
        layer = {"squeeze": ".fc1", "excite": ".fc2"}.get(found[3], found[4])
        return f"{place}.block.{parts.index(found[3].replace('excite', 'squeeze'))}{layer}"

    last = 1 + (sum(map(len, net.stages)) if by_unit else len(net.stages))
    layout = {_UNIT: part, "^stem.first": "0", ".*last": str(last), r"\.conv": ".0", r"\.bn": ".1"}
    return layout | {"^pool.hidden": "classifier.0"} | (_IN_FEATURES if net.hidden else {})


def of(network: Network) -> list[Layout]:
    """The layouts in which a network is found."""
    if isinstance(network, AlexNet):
        return [_ALEXNET]
    if isinstance(network, DenseNet):
        return [_DENSENET, _EARLY_DENSENET]
    if isinstance(network, EfficientNet):
        return [_timm_efficientnet(network), _torchvision_efficientnet(network)]
    if isinstance(network, ConvNeXt):
        return [_TIMM_CONVNEXT, _TORCHVISION_CONVNEXT | (_IN_FEATURES if network.last_norm else {})]
    if not isinstance(network, ViT):
        return [_RESNET, _TRANSFORMERS_RESNET, NUMBERED_RESNET]
    if network.siglip or network.clip:
        return [_CLIP if network.clip else _SIGLIP]
    if network.layer_scale:
        return [_TIMM_VIT, _DINOV2, _DINOV2_IN_MEMORY]
    return [_TIMM_VIT, _TORCHVISION_VIT, _VIT, _VIT_IN_MEMORY]


def upstream_name(layout: Layout, path: tuple[Any, ...]) -> str:
    """The state dict's name for the leaf at `path` in a tree of params and stats."""
    name = ".".join(part.key for part in path[1:])
    for pattern, replacement in {**layout, **_LEAVES}.items():
        name = re.sub(pattern, replacement, name)
    return name


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def plain_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without the names of wrappers, and with each joined projection of attention as three."""
    found: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        plain = name if unwrapped(name) in tensors else unwrapped(name)
        joined = _JOINED.fullmatch(plain)
        if joined and tensor.ndim:
            names = (f"{joined[1]}{layer}.{joined[2]}" for layer in ("query", "key", "value"))
            found.update(zip(names, np.array_split(tensor, 3), strict=True))
        else:
            found[plain] = tensor
    return found
