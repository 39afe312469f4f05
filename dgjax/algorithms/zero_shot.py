"""Zero-shot classification by a vision-language model (Radford et al., 2021).

    logits = scale · cosine(image features, text features of each class)

No image is trained on. The text tower runs once and becomes the head, so the saved model does without it.
The scale is the model's own, and SigLIP's bias is the same for all classes, so it drops out of the softmax.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from dgjax.algorithms.core.gradient import pretrained
from dgjax.algorithms.core.interface import Algorithm, Captions, Parents, Task
from dgjax.algorithms.core.solver import FrozenEncoder, Solution, SolverContext, Workload
from dgjax.errors import refuse_unknown
from dgjax.model import Model
from dgjax.nets.backbones import get_backbone
from dgjax.runtime.settings import Descriptions, WeightsSource
from dgjax.runtime.words import listed

NUMBER = r"[\W\d]+"
NUMBERED = r"(class|label|category|cls|type|group|grade|id|c|n)\W*\d+"


class Prompted(Algorithm):
    """The settings of a method that reads what the classes are called."""

    prompt: str = "an image of a {}."  # for a class that has no description
    descriptions: Descriptions = ()  # {"class": "a whole text"}, or a list of texts for a class

    def texts(self, task: Task) -> tuple[tuple[str, ...], ...]:
        given = {name: tuple(texts) for name, *texts in self.descriptions}
        refuse_unknown("class in the descriptions", given, task.classes)
        self.require("{}" in self.prompt, "needs {} in its prompt, where each class's name goes")
        return tuple(given.get(name) or (self.prompt.replace("{}", words(name)),) for name in task.classes)

    def nameless(self, task: Task) -> list[str]:
        """The classes that tell a text model nothing: numbers, such as 0 or class_1, with no description.

        A prompt such as "the digit {}" says that the images show the numbers.
        """
        described = {name for name, *_ in self.descriptions}
        shows_numbers = re.search("digit|number|numeral", self.prompt, re.IGNORECASE)
        pattern = NUMBERED if shows_numbers else f"{NUMBERED}|{NUMBER}"
        return [name for name in task.classes if name not in described and re.fullmatch(pattern, words(name))]

    def captions(self, task: Task, backbone: str, weights: str) -> Captions:
        """The parent whose `params` are the zero-shot head."""
        source = pretrained("text", backbone, weights).get("text")
        self.require(
            get_backbone(backbone).reads_text and source is not None,
            f"reads text only with a pretrained SigLIP or CLIP, such as siglip_b16, and has {backbone}",
        )
        self.require(
            not self.nameless(task),
            f"reads the names of the classes, and {listed(self.nameless(task))} tell a text model nothing. "
            'Give descriptions, as in --config.algorithm.descriptions.CLASS="a photo of a dog". If the '
            'numbers are what the images show, give a prompt such as "the digit {}"',
        )
        assert source is not None
        return Captions(backbone, source.source, self.texts(task))


class ZeroShot(Prompted, FrozenEncoder):
    name = "zero_shot"
    title = "Zero-shot"
    revision = 2
    default_backbone = "siglip_b16"

    backbone: str = "siglip_b16"
    weights: WeightsSource = "default"

    def solve(self, task: Task, parents: Parents, ctx: SolverContext) -> Solution:
        encoder, kernel = parents["weights"], parents["text"].params["kernel"]
        head = {"kernel": kernel, "bias": np.zeros_like(kernel[0])}
        return Solution(Model(self.spec(task), {"encoder": encoder.params, "head": head}, {"encoder": {}}))

    def parents(self, task: Task) -> Mapping[str, Any]:
        text = self.captions(task, self.backbone, self.weights)
        return {**pretrained("weights", self.backbone, self.weights), "text": text}

    def workload(self, task: Task) -> Workload:
        return Workload({self.encoder(task, self.backbone): 0})


def words(name: str) -> str:
    """A folder's name as it reads in a sentence: `RiverLake` and `river_lake` are both `river lake`."""
    return re.sub(r"_+|(?<=[a-z])(?=[A-Z][a-z])", " ", name).strip().lower()
