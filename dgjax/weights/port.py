"""From the names and layouts of torchvision, timm and transformers to those of `dgjax.nets`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dgjax.errors import WeightsError
from dgjax.nets.backbones import get_backbone

# Substitutions, in order, that turn a dotted path of ours into the upstream name.
_LEAVES = {r"\.(kernel|scale)$": ".weight", r"\.(mean|var)$": r".running_\1"}
_RESNET = {r"^stem\.": "", "unit": "", "conv_shortcut": "downsample.0", "bn_shortcut": "downsample.1"}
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
_RENAMES = {
    "resnet18": _RESNET,
    "resnet50": _RESNET,
    "alexnet": _ALEXNET,
    "vit_b16": _VIT,
    "siglip_b16": _SIGLIP,
}
_RENAMES |= {f"dinov2_{size}{end}": _DINOV2 for size in ("small", "base", "large") for end in ("", "_concat")}
# What a wrapper puts before every name.
_PREFIX = re.compile(r"^(module\.)?(vit\.|dinov2\.|resnet\.|vision_model\.)?")
# The heads of pretraining, its mask token, SigLIP's text tower, and a counter that batch norm does not use.
_UNUSED = re.compile(
    r"(fc|classifier(\.[16])?|pooler\.dense)\.(weight|bias)|embeddings\.mask_token|.*\.num_batches_tracked"
    r"|text_model\..*|logit_(scale|bias)"
)


@functools.cache
def shapes(backbone: str) -> dict[str, Any]:
    """The shapes of the backbone's `params` and `stats`."""
    network = get_backbone(backbone)
    if backbone not in _RENAMES:
        raise WeightsError(
            f"The backbone {backbone!r} trains from scratch: leave its weights unset. "
            f"Pretrained weights can be loaded into {', '.join(_RENAMES)}."
        )
    params, stats = jax.eval_shape(lambda: network.init(jax.random.key(0), 224))
    return {"params": params, "stats": stats}


def upstream_name(renames: Mapping[str, Any], path: tuple[Any, ...]) -> str:
    """The state dict's name for the leaf of `shapes(backbone)` at `path`."""
    name = ".".join(part.key for part in path[1:])
    for pattern, replacement in {**renames, **_LEAVES}.items():
        name = re.sub(pattern, replacement, name)
    return name


def port(backbone: str, tensors: Mapping[str, np.ndarray], source: str) -> dict[str, Any]:
    """Fills `shapes(backbone)`. Every tensor must be used: ResNet-34's include all of ResNet-18's."""
    left = {_PREFIX.sub("", name): tensor for name, tensor in tensors.items()}
    renames: Mapping[str, Any] = _RENAMES[backbone]
    if renames is _RESNET and any(name.startswith("embedder.") for name in left):
        renames = _TRANSFORMERS_RESNET
    if renames is _DINOV2 and any("q_proj" in name for name in left):
        renames = _DINOV2_IN_MEMORY
    for kind in ("weight", "bias"):  # SigLIP's pooling stores three layers as one
        if (joined := left.pop(f"head.attention.in_proj_{kind}", None)) is not None:
            names = (f"head.{layer}.{kind}" for layer in ("query", "key", "value"))
            left.update(zip(names, np.array_split(joined, 3), strict=True))

    def misfit(problem: str) -> WeightsError:
        return WeightsError(
            f"The weights {source} do not fit {backbone}: {problem}. "
            f"Give weights laid out as {get_backbone(backbone).weights}, or choose the backbone of these."
        )

    def take(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        name = upstream_name(renames, path)
        if name not in left:
            raise misfit(f"{name} is missing")
        tensor = left.pop(name)
        # [out, in, height, width] becomes [height, width, in, out], and [out, in] becomes [in, out].
        ported = tensor.transpose({4: (2, 3, 1, 0), 2: (1, 0)}.get(tensor.ndim, range(tensor.ndim)))
        if ported.shape != wanted.shape:
            raise misfit(f"{name} has the shape {tensor.shape}")
        ported = np.ascontiguousarray(ported, np.float32)
        if not np.isfinite(ported).all():
            raise misfit(f"{name} is not finite")
        return ported

    weights = jax.tree.map_with_path(take, shapes(backbone))
    if extra := sorted(name for name in left if not _UNUSED.fullmatch(name)):
        raise misfit(f"it has no place for {extra[0]}")
    return weights
