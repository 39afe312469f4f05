"""The text towers of SigLIP and CLIP, as in the transformers library. They only ever build a head."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from dgjax.nets.layers import INFERENCE, Dense
from dgjax.nets.vit import Layer, ViT, norm


class TextTower(nn.Module):
    layers: ViT
    vocabulary: int
    length: int  # in tokens

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """`tokens` is `[N, length]`. For CLIP, each row is padded with the token that ends a text."""
        vit = self.layers
        zeros = nn.initializers.zeros
        words = self.param("words", zeros, (vit.width, self.vocabulary))
        x = jnp.take(words, tokens, 1).transpose(1, 2, 0)
        x += self.param("positions", zeros, (vit.width, self.length)).T
        for i in range(vit.depth):
            x = Layer(vit, name=f"layer{i}")(x, INFERENCE)
        x = norm(vit, "norm", x)
        if not vit.clip:
            return Dense(vit.width, name="head")(x[:, -1])
        end = jnp.argmax(tokens == tokens[:, -1:], 1)
        return Dense(vit.clip, use_bias=False, name="projection")(x[jnp.arange(len(x)), end])
