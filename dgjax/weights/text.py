"""What a SigLIP's or CLIP's text tower makes of some texts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from dgjax.errors import ConfigError, WeightsError
from dgjax.nets import configs, layers
from dgjax.nets.backbones import get_backbone
from dgjax.nets.text import TextTower
from dgjax.runtime.console import log
from dgjax.runtime.words import listed
from dgjax.weights import fetch, layouts, port, sources

BATCH = 8


def class_directions(backbone: str, source: str, texts: Sequence[Sequence[str]]) -> np.ndarray:
    """`[feature, class]`: the kernel that turns image features of length 1 into the model's own logits.

    Each class has one text or more, whose embeddings are averaged.
    """
    every = tuple(text for own in texts for text in own)
    embeddings, scale = embed(backbone, source, sources.identity(source), every)
    ends = np.cumsum([len(own) for own in texts])[:-1]
    means = np.stack([own.mean(0) for own in np.split(embeddings, ends)], 1)
    return scale * means / np.linalg.norm(means, axis=0)


@functools.lru_cache(maxsize=8)  # each stage of a sweep asks for the same
def embed(backbone: str, source: str, identity: str, texts: tuple[str, ...]) -> tuple[np.ndarray, np.float32]:
    """Embeddings of length 1, and the scale of the model's logits. `identity` tells a file that changed."""
    config = sources.find(_described_by(backbone, source, "config.json"), "config.json")
    tower = configs.text_tower(source, configs.read_json(config))
    tokens = _tokens(_described_by(backbone, source, "tokenizer.json"), texts, tower)
    shapes = jax.eval_shape(tower.init, jax.random.key(0), tokens[:1])
    tensors = fetch.read(source).tensors
    params = jax.device_put(port.fill(shapes, tensors, layouts.TEXT_TOWER, source, "a text tower")["params"])
    if "logit_scale" not in tensors or tokens.max() >= tower.vocabulary:
        raise WeightsError(f"{source} lacks its logit_scale, or has another model's tokenizer.json.")
    forward = jax.jit(lambda params, tokens: layers.apply(tower, params, {}, tokens)[0])
    batches = np.resize(tokens, (-(-len(tokens) // BATCH), BATCH, tower.length))
    found = np.concatenate([forward(params, batch) for batch in batches])[: len(texts)]
    scale = np.exp(np.float32(tensors["logit_scale"].item()))
    return found / np.linalg.norm(found, axis=1, keepdims=True), scale


def _described_by(backbone: str, source: str, file: str) -> str:
    """The source, if it has this file with its weights. Otherwise, the backbone's own model."""
    for model in (source, get_backbone(backbone).weights):
        if model and sources.find(model, file):
            return model
    raise WeightsError(f"{source} has no {file}. Give weights that have it in their folder.")


def _tokens(model: str, texts: Sequence[str], tower: TextTower) -> np.ndarray:
    """SigLIP and CLIP were trained on lower case, which the tokenizer.json of SigLIP 2 does not apply."""
    from tokenizers import Tokenizer

    file = sources.find(model, "tokenizer.json")
    length = tower.length
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # it raises nothing narrower
        raise WeightsError(f"Cannot read {file}: {error}. Fetch it again.") from error
    # SigLIP reads the last position, so its padding matters. CLIP finds a text's end by the token there.
    pad = None if tower.layers.clip else _pad_id(model, tokenizer)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    rows = [tokenizer.encode(text.lower().encode(errors="replace").decode()).ids for text in texts]
    for text, row in zip(texts, rows, strict=True):
        if len(row) > length:
            raise ConfigError(
                f"The text tower reads {length} tokens. Shorten {text!r}, which has {len(row)}."
            )
    unknown = tokenizer.token_to_id("<unk>")
    if foreign := [repr(text) for text, row in zip(texts, rows, strict=True) if unknown in row]:
        log.warning("The text tower lacks letters of %s. Give descriptions in English.", listed(foreign))
    padded = [row + [row[-1] if pad is None else pad] * (length - len(row)) for row in rows]
    return np.array(padded, np.int32)


def _pad_id(model: str, tokenizer: Any) -> int | None:
    if tokenizer.padding:
        return tokenizer.padding["pad_id"]
    token = configs.read_json(sources.find(model, "tokenizer_config.json")).get("pad_token")
    if isinstance(token, dict):
        token = token.get("content")
    return tokenizer.token_to_id(token) if token else None
