"""What transformers makes of images and texts with whole SigLIPs and CLIPs, recorded.

To record it again, with the `torch` extra and sentencepiece installed: python -m tests.nets.towers
"""

import json
import pathlib
import tempfile

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.inference.classifiers import pictures
from tests.nets.references import FOLDER, formula

RECORD = FOLDER / "towers.json"
WORDS = ["<unk>", "an", "image", "of", "a", "bars", "checks", "stripes", "wide", ".", "<end>"]
TEXTS = ["an image of a bars.", "wide checks", "stripes"]
PADS = {"siglip2": 9}  # the others pad with the token that ends a text
SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2 = "google/siglip2-base-patch16-224"
REAL_TEXTS = ["an image of a dog.", "An X-ray (chest), naïve & 3 mm!", "river lake"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 10)])
    return words


def weights(shapes):
    """Embeddings and the scale are large enough for the texts to matter."""
    return {
        name: np.asarray(formula(name, shape) + (name == "logit_scale")) for name, shape in shapes.items()
    }


def recorded(name):
    return json.loads(RECORD.read_text())[name]


def write(name, folder):
    """A small model's folder, as on the hub."""
    case = recorded(name)
    save_file(weights(case["shapes"]), folder / "model.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": WORDS[PADS.get(name, 10)]}))
    for file, content in case["files"].items():
        (folder / file).write_text(json.dumps(content))


def record():
    import torch
    import transformers as hf

    def outputs(model, processor, tokens):
        found = model.eval()(torch.tensor(tokens), **processor(pictures(), return_tensors="pt"))
        probabilities = found.logits_per_image.softmax(-1)
        kept = dict(image=found.image_embeds, text=found.text_embeds, probabilities=probabilities)
        return {name: np.round(each.tolist(), 7).tolist() for name, each in kept.items()}

    def small(config, processor, pad=10):
        with tempfile.TemporaryDirectory() as name:
            hf.AutoModel.from_config(config).save_pretrained(folder := pathlib.Path(name))
            processor.save_pretrained(folder)
            shapes = {key: list(each.shape) for key, each in load_file(folder / "model.safetensors").items()}
            save_file(weights(shapes), folder / "model.safetensors", {"format": "pt"})
            files = {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}
            tokens = [(tokenizer().encode(text).ids + [pad] * 8)[:8] for text in TEXTS]
            found = outputs(hf.AutoModel.from_pretrained(folder), processor, tokens)
        return {"shapes": shapes, "files": files, **found}

    layers = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
    image = layers | dict(patch_size=4, image_size=12)
    text = layers | dict(vocab_size=11, max_position_embeddings=8, bos_token_id=0, eos_token_id=10)
    square, exact = {"height": 12, "width": 12}, {"hidden_act": "gelu"}
    cropping = hf.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size=square)
    real = hf.AutoTokenizer.from_pretrained(SIGLIP)(REAL_TEXTS, padding="max_length")["input_ids"]
    real2 = hf.Siglip2Tokenizer.from_pretrained(SIGLIP2)(REAL_TEXTS, padding="max_length", max_length=64)
    found = {
        "siglip": small(
            hf.SiglipConfig(text_config=text, vision_config=image), hf.SiglipImageProcessorPil(size=square)
        ),
        "siglip2": small(
            hf.SiglipConfig(text_config=text, vision_config=image),
            hf.SiglipImageProcessorPil(size=square),
            PADS["siglip2"],
        ),
        "clip": small(hf.CLIPConfig(text_config=text, vision_config=image, projection_dim=6), cropping),
        "open_clip": small(
            hf.CLIPConfig(text_config=text | exact, vision_config=image | exact, projection_dim=6), cropping
        ),
        SIGLIP: outputs(
            hf.AutoModel.from_pretrained(SIGLIP), hf.SiglipImageProcessorPil.from_pretrained(SIGLIP), real
        ),
        SIGLIP2: outputs(
            hf.AutoModel.from_pretrained(SIGLIP2),
            hf.SiglipImageProcessorPil.from_pretrained(SIGLIP2),
            real2["input_ids"],
        ),
    }
    RECORD.write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    record()
