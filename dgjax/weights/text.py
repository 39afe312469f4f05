"""What a SigLIP's or CLIP's text tower makes of some texts."""

import functools
import pathlib
from collections.abc import Sequence

import jax
import numpy as np

from dgjax import weights
from dgjax.errors import ConfigError, WeightsError
from dgjax.nets import families, layers
from dgjax.nets.backbones import get_backbone
from dgjax.runtime import hub
from dgjax.runtime.console import log
from dgjax.runtime.words import listed
from dgjax.weights import port

BATCH = 8


def class_directions(backbone: str, source: str, texts: Sequence[Sequence[str]]) -> np.ndarray:
    """`[feature, class]`: the kernel that turns image features of length 1 into the model's own logits.

    Each class has one text or more, whose embeddings are averaged.
    """
    every = tuple(text for own in texts for text in own)
    embeddings, scale = embed(backbone, source, weights.weights_identity(source), every)
    ends = np.cumsum([len(own) for own in texts])[:-1]
    means = np.stack([own.mean(0) for own in np.split(embeddings, ends)], 1)
    return scale * means / np.linalg.norm(means, axis=0)


@functools.lru_cache(maxsize=8)  # each stage of a sweep asks for the same
def embed(backbone: str, source: str, identity: str, texts: tuple[str, ...]) -> tuple[np.ndarray, np.float32]:
    """Embeddings of length 1, and the scale of the model's logits. `identity` tells a file that changed."""
    tower = families.text_tower(source, families.read_json(_beside(backbone, source, "config.json")))
    tokens = _tokens(_beside(backbone, source, "tokenizer.json"), texts, tower.length)
    shapes = jax.eval_shape(tower.init, jax.random.key(0), tokens[:1])
    tensors = weights.read_tensors(source)
    params = jax.device_put(port.fill(shapes, tensors, port.TEXT_TOWER, source, "a text tower")["params"])
    if "logit_scale" not in tensors or tokens.max() >= tower.vocabulary:
        raise WeightsError(f"{source} lacks its logit_scale, or has another model's tokenizer.json.")
    forward = jax.jit(lambda params, tokens: layers.apply(tower, params, {}, tokens)[0])
    batches = np.resize(tokens, (-(-len(tokens) // BATCH), BATCH, tower.length))
    found = np.concatenate([forward(params, batch) for batch in batches])[: len(texts)]
    scale = np.exp(np.float32(tensors["logit_scale"].item()))
    return found / np.linalg.norm(found, axis=1, keepdims=True), scale


def _beside(backbone: str, source: str, file: str) -> pathlib.Path:
    """A file of weights may have the model's other files in its folder. If not, they are the backbone's."""
    path = pathlib.Path(source).expanduser()
    if path.is_file() and path.with_name(file).is_file():
        return path.with_name(file)
    name = source if hub.is_id(source) and not path.is_file() else get_backbone(backbone).weights
    return hub.download(str(name), file, "give a file of weights that has it in its folder.")


def _tokens(file: pathlib.Path, texts: Sequence[str], length: int) -> np.ndarray:
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # it raises nothing narrower
        raise WeightsError(f"Cannot read {file}: {error}. Fetch it again.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    rows = [tokenizer.encode(text.encode(errors="replace").decode()).ids for text in texts]
    for text, row in zip(texts, rows, strict=True):
        if len(row) > length:
            raise ConfigError(
                f"The text tower reads {length} tokens. Shorten {text!r}, which has {len(row)}."
            )
    unknown = tokenizer.token_to_id("<unk>")
    if foreign := [repr(text) for text, row in zip(texts, rows, strict=True) if unknown in row]:
        log.warning("The text tower lacks letters of %s. Give descriptions in English.", listed(foreign))
    return np.array([row + row[-1:] * (length - len(row)) for row in rows], np.int32)
