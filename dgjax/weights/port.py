"""From the names and layouts of torchvision, timm and transformers to those of `dgjax.nets`."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from dgjax.errors import WeightsError
from dgjax.nets.alexnet import AlexNet
from dgjax.nets.backbones import get_backbone
from dgjax.nets.vit import ViT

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
# What wrappers put before every name.
_PREFIX = re.compile(r"^(module\.|_orig_mod\.|model\.|backbone\.)*(vit\.|dinov2\.|resnet\.|vision_model\.)?")
# What pretraining alone used, text towers, and counters.
_UNUSED = re.compile(
    r"pooler\.dense\..*|(embeddings\.)?mask_token|.*\.(num_batches_tracked|position_ids)"
    r"|text_(model|projection)\..*|logit_(scale|bias)"
)
_JOINED = re.compile(r"(.*?)(?:attention\.(?<=head\.attention\.))?(?:qkv\.|in_proj_)(weight|bias)")


@functools.cache
def shapes(backbone: str) -> dict[str, Any]:
    """The shapes of the backbone's `params` and `stats`."""
    network = get_backbone(backbone)
    if network.design is None:
        raise WeightsError(
            f"No file of weights fits the backbone {backbone!r}: leave its weights unset. A network of your "
            "own brings them through register_backbone(weights=…), and otherwise trains from scratch."
        )
    params, stats = jax.eval_shape(lambda: network.init(jax.random.key(0), 8 * network.min_size))
    return {"params": params, "stats": stats}


def plain_names(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Without the prefixes of wrappers, and with each joined projection of attention as three."""
    found: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        plain = _PREFIX.sub("", name)
        if joined := _JOINED.fullmatch(plain):
            names = (f"{joined[1]}{layer}.{joined[2]}" for layer in ("query", "key", "value"))
            found.update(zip(names, np.array_split(tensor, 3), strict=True))
        else:
            found[plain] = tensor
    return found


def _renames(network: object, names: Collection[str]) -> Mapping[str, Any]:
    """The layout is told by a name that it alone has."""

    def has(part: str) -> bool:
        return any(part in name for name in names)

    if isinstance(network, AlexNet):
        return _ALEXNET
    if not isinstance(network, ViT):
        return _TRANSFORMERS_RESNET if has("embedder.") else _RESNET
    if network.siglip or network.clip:
        return _CLIP if network.clip else _SIGLIP
    if has("patch_embed.") or has("conv_proj."):
        return _TIMM_VIT if has("patch_embed.") else _TORCHVISION_VIT
    if network.layer_scale:
        return _DINOV2_IN_MEMORY if has("q_proj") else _DINOV2
    return _VIT_IN_MEMORY if has("q_proj") else _VIT


def upstream_name(renames: Mapping[str, Any], path: tuple[Any, ...]) -> str:
    """The state dict's name for the leaf of `shapes(backbone)` at `path`."""
    name = ".".join(part.key for part in path[1:])
    for pattern, replacement in {**renames, **_LEAVES}.items():
        name = re.sub(pattern, replacement, name)
    return name


def _misfit(source: str, backbone: str, problem: str) -> WeightsError:
    return WeightsError(
        f"The weights {source} do not fit {backbone}: {problem}. Choose the backbone of these, or give "
        "weights laid out as in timm, torchvision or transformers, with at most one linear layer on top."
    )


def fill(
    wanted: Mapping[str, Any], left: dict[str, np.ndarray], renames: Mapping[str, Any], source: str, what: str
) -> dict[str, Any]:
    """An array for each of the `wanted` shapes, taken out of `left`."""

    def take(path: tuple[Any, ...], wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        name = upstream_name(renames, path)
        if name not in left:
            raise _misfit(source, what, f"{name} is missing")
        tensor = left.pop(name)
        # [out, in, height, width] becomes [height, width, in, out], and [out, in] becomes [in, out].
        ported = tensor.transpose({4: (2, 3, 1, 0), 2: (1, 0)}.get(tensor.ndim, range(tensor.ndim)))
        if ported.shape != wanted.shape:
            raise _misfit(source, what, f"{name} has the shape {tensor.shape}")
        ported = np.ascontiguousarray(ported, np.float32)
        if not np.isfinite(ported).all():
            raise _misfit(source, what, f"{name} is not finite")
        return ported

    return jax.tree.map_with_path(take, wanted)


def port(backbone: str, tensors: Mapping[str, np.ndarray], source: str) -> dict[str, Any]:
    """Fills `shapes(backbone)`, and adds the linear `head` that came with them, if any.

    Every tensor must be used: ResNet-34's include all of ResNet-18's.
    """
    wanted, network, left = shapes(backbone), get_backbone(backbone).module, plain_names(tensors)
    weights = fill(wanted, left, _renames(network, left), source, backbone)
    pooling = "head." if isinstance(network, ViT) and network.mean_pool else None  # SigLIP's own, left idle
    extra = sorted(n for n in left if not _UNUSED.fullmatch(n) and not (pooling and n.startswith(pooling)))
    layer = next((name.removesuffix("weight") for name in extra if left[name].ndim == 2), "no layer")
    if strangers := [name for name in extra if name not in (f"{layer}weight", f"{layer}bias")]:
        raise _misfit(source, backbone, f"it has no place for {strangers[0]}")
    head = {
        "bias" if n.endswith("bias") else "kernel": np.array(left[n].T, np.float32, order="C") for n in extra
    }
    return weights | ({"head": head} if head else {})
