"""The text of SigLIP 2, which is padded with a token of its own and is not lower-cased by its tokenizer."""

import numpy as np
import pytest

from dgjax.runtime import hub
from dgjax.weights import text
from tests.nets import towers


def embeddings(source, texts):
    return text.embed("siglip_b16", source, source, tuple(texts))[0]


@pytest.mark.parametrize("stated_in", ["tokenizer.json", "tokenizer_config.json"])
def test_texts_are_lowered_and_padded_as_in_transformers(stated_in, tmp_path):
    towers.write("siglip2", tmp_path)
    if stated_in == "tokenizer.json":
        (tmp_path / "tokenizer_config.json").unlink()
        tokenizer = towers.tokenizer()
        tokenizer.enable_padding(pad_id=towers.PADS["siglip2"], length=8)
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    found = embeddings(str(tmp_path / "model.safetensors"), [each.title() for each in towers.TEXTS])
    np.testing.assert_allclose(found, towers.recorded("siglip2")["text"], atol=1e-5)
    assert abs(found - towers.recorded("siglip")["text"]).max() > 1e-2, "the padding must matter"


@pytest.mark.full
@pytest.mark.skipif(not hub.cached(towers.SIGLIP2, "model.safetensors"), reason="1.5 GB, and not at hand")
def test_the_real_siglip2_agrees_with_transformers():
    found = embeddings(towers.SIGLIP2, towers.REAL_TEXTS)
    np.testing.assert_allclose(found, towers.recorded(towers.SIGLIP2)["text"], atol=1e-5)
