"""`predict` and `embed`: any number of unlabelled images, streamed through the model."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from dgjax.data import Images, arrays, find_images
from dgjax.data.batches import Example
from dgjax.data.checking import blanks
from dgjax.data.images import hash_bytes, range_mark
from dgjax.data.pixels import cache
from dgjax.errors import ConfigError, DataError
from dgjax.inference import doubt, features, passes
from dgjax.model import Inputs, Model
from dgjax.runtime import devices, ranges
from dgjax.runtime.console import log, progress
from dgjax.scoring.predictions import Predictions

Paths = Any  # files, folders, PIL images, arrays or `Images`
Item = tuple[str, Callable[[], bytes]]  # an image's name, and how to read its file
OnError = Callable[[str, DataError], None]
LEAST_TO_CACHE = 8  # images. Fewer are quicker to compute than the weights are to hash


class Decoded(NamedTuple):
    path: str
    digest: int
    example: Example


def predict(
    model: Model,
    paths: Paths,
    *,
    top_k: int = 1,
    context: Any = None,
    on_error: OnError | None = None,
    max_error: float | None = None,
) -> list[dict[str, Any]]:
    """One `{path, label, probability}` for each image.

    `paths` is files and folders, PIL images, arrays, or `data.target`. An array is one image or a batch, with
    its channels last, as uint8 or as floats from 0 to 1. An image in memory has a `path` such as `images[3]`.

    Where the model can judge them, each also says whether it is `unfamiliar`, and whether to `abstain`.
    The images that were not abstained on erred at most `max_error` of the time, by default 0.05, on held-out
    sources, or on a site's labels if the model was adapted to some. Any other site may do worse.

    With `top_k` above 1, each also lists its `top` classes. An unreadable file raises `DataError`,
    unless there is an `on_error(path, error)` to hear of it; then the rest go on. `context` is for
    DA-ERM: unlabelled images from the domain.
    """
    return list(
        predictions(model, paths, top_k=top_k, context=context, on_error=on_error, max_error=max_error)
    )


def predictions(
    model: Model,
    paths: Paths,
    *,
    top_k: int = 1,
    context: Any = None,
    on_error: OnError | None = None,
    max_error: float | None = None,
) -> Iterator[dict[str, Any]]:
    """`predict` as a stream, which holds one batch in memory."""
    if top_k < 1:
        raise ConfigError(f"top_k must be at least 1, not {top_k}.")
    constants = _constants(model, paths, context)
    least = doubt.least_confidence(model, max_error)
    folders = _folders(paths)
    distances = collections.defaultdict(list)
    for names, batch in _outputs(model, _decoded(model, paths, on_error), constants):
        table = passes.tabulate(model, batch)
        marks = doubt.marks(model, table, least)
        for i, path in enumerate(names):
            if not np.isfinite(table.logits[i]).all():
                _report(path, passes.NotFinite(path), on_error)
                continue
            top = _most_probable(table, i, top_k)
            row = {"path": path, **top[0], **{name: bool(marked[i]) for name, marked in marks.items()}}
            folder = next((each for each in folders if path.startswith(each)), "")
            distances[folder].append(table.distances[i])
            yield row | {"top": top} if top_k > 1 else row
    for folder, own in distances.items():
        doubt.warn_of_shift(model, f"The images in {folder}" if folder else "These images", own)


def _most_probable(table: Predictions, row: int, count: int) -> list[dict[str, Any]]:
    probabilities = np.exp(table.log_probabilities[row])
    ranked = np.argsort(-probabilities, kind="stable")[:count]
    return [{"label": table.classes[k], "probability": float(probabilities[k])} for k in ranked]


def _folders(paths: Paths) -> list[str]:
    """Each is judged by itself, so that one which has shifted does not hide among the others."""
    given = filter(arrays.is_path, paths if isinstance(paths, list | tuple) else [paths])
    return [os.path.join(path, "") for path in map(os.path.expanduser, given) if os.path.isdir(path)]


def embed(model: Model, images: Any, *, context: Any = None) -> dict[str, Any]:
    """The model's inner values as NumPy arrays, with a row for each of `paths`. It takes what `predict` does.

    `features` come before any mask, and `masks` are ones for a model without one, so the head reads their
    product and gives `logits`. `mapped` is what LRDG's U-Net makes of each image, on the scale of 0 to 1, or
    None for another model. For an ensemble it is the first member's.
    """
    constants = _constants(model, images, context)
    found = list(_in_batches(_inner_values, model, _decoded(model, images, None), constants))
    if not found:
        raise DataError("There are no images to embed.")
    names, batches = zip(*found, strict=True)
    joined = jax.tree.map(lambda *each: np.concatenate(each), *batches)
    return {"paths": [path for paths in names for path in paths]} | joined


def _inner_values(model: Model, inputs: Inputs) -> dict[str, Any]:
    logits, unmasked, masks = model(inputs)
    mapped = model.members[0].mapped_pixels(inputs["image"]) if model.spec.mapper else None
    return {"features": unmasked, "masks": masks, "mapped": mapped, "logits": logits}


def _constants(model: Model, images: Any, context: Any) -> dict[str, Any]:
    if not isinstance(model, Model):
        raise ConfigError(f"Expected a model, not {type(model).__name__}. Open a folder with dgjax.load.")
    domain = images.name if isinstance(images, Images) else None
    return passes.conditioning(model, domain, read_context(model, context))


def read_context(model: Model, context: Any) -> np.ndarray | None:
    """A domain's context, from some of its images, unless it is that vector already."""
    if context is None or not model.spec.head.adapts or getattr(context, "ndim", None) == 1:
        return context
    if isinstance(context, Images):
        return passes.context_of(model, context)
    batches = _in_batches(Model.context, model, _decoded(model, context, None), {})
    return np.concatenate([rows for _, rows in batches]).mean(0)


def _outputs(model: Model, images: Iterator[Decoded], constants: Any) -> Iterator[tuple[list[str], Any]]:
    """`passes.outputs`, through the feature cache unless the images are very few."""
    model = devices.replicate(model)  # once, for the backbones and the head
    first = list(itertools.islice(images, LEAST_TO_CACHE))
    images = itertools.chain(first, images)
    if len(first) == LEAST_TO_CACHE:
        images = _as_features(model, images)
    return _in_batches(passes.outputs, model, images, constants)


def _as_features(model: Model, images: Iterator[Decoded]) -> Iterator[Decoded]:
    streams = [features.Stream(model, part, blocks) for part, blocks in model.spec.depths.items()]
    try:
        while chunk := list(itertools.islice(images, passes.batch_size(model))):
            _, digests, examples = zip(*chunk, strict=True)
            columns = {stream.name: stream.features(digests, examples) for stream in streams}
            for i, image in enumerate(chunk):
                yield image._replace(example={name: rows[i] for name, rows in columns.items()})
    finally:
        for stream in streams:
            stream.flush()


def _in_batches(
    forward: passes.Forward, model: Model, images: Iterator[Decoded], constants: Any
) -> Iterator[tuple[list[str], Any]]:
    """The names and outputs of images whose number is not known beforehand."""
    most = passes.batch_size(model)
    placed = devices.replicate(model)
    size = 0
    while chunk := list(itertools.islice(images, most)):
        examples = [image.example for image in chunk]
        size = size or len(chunk) + -len(chunk) % devices.mesh().size  # a few files need no full batch
        (found,) = passes.batched(forward, placed, examples.__getitem__, len(chunk), size, constants)
        yield [image.path for image in chunk], found


def _decoded(model: Model, paths: Paths, on_error: OnError | None) -> Iterator[Decoded]:
    """The images that can be read."""
    mark = int(range_mark(model.spec.pixel_range))

    def read(item: Item) -> Decoded | DataError:
        path, read_file = item
        try:
            content = read_file()
            return Decoded(path, hash_bytes(content) ^ mark, {"image": pixels(model, content, path)})
        except DataError as error:
            return error

    queue = iter(progress(items(paths, model.spec.pixel_range, on_error), desc="predict", unit="image"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        while chunk := list(itertools.islice(queue, passes.batch_size(model))):
            for (path, _), result in zip(chunk, pool.map(read, chunk), strict=True):
                if isinstance(result, DataError):
                    _report(path, result, on_error)
                else:
                    if _is_blank(result.example["image"]):
                        log.warning("%s is blank or nearly black, so its label means little.", path)
                    yield result


def pixels(model: Model, content: bytes, path: str) -> np.ndarray:
    """A file as the model sees it. One that is blank only for want of a range is refused."""
    spec = model.spec
    prepare = functools.partial(cache.prepare, content, path, spec.image_size, spec.resize)
    image = prepare(spec.pixel_range)
    if spec.pixel_range is None and _is_blank(image) and not _is_blank(prepare(ranges.OWN)):
        raise DataError(
            f"{path} has more than 8 bits and fills little of their range, so this model would see it as "
            'blank. Save it with 8 bits, or set "pixel_range" in the model\'s spec.json to the values of '
            'black and white, such as "0,4095".'
        )
    return image


def _is_blank(image: np.ndarray) -> bool:
    return bool(image.max() <= blanks.DARK or np.ptp(image, axis=(0, 1)).max() <= blanks.BLANK)


def items(images: Any, pixel_range: str | None, on_error: OnError | None) -> Iterator[Item]:
    for number, given in enumerate([images] if isinstance(images, Images) else arrays.items(images)):
        if isinstance(given, Images):
            yield from ((given.path(i), functools.partial(given.read, i)) for i in range(len(given)))
        elif arrays.is_path(given):
            files = _files(os.fspath(given), on_error)
            yield from ((file, functools.partial(arrays.content, file, file)) for file in files)
        else:
            yield (name := f"images[{number}]"), functools.partial(arrays.content, given, name, pixel_range)


def _files(path: str, on_error: OnError | None) -> Iterator[str]:
    try:
        files = iter(find_images([path]))
        if (first := next(files, None)) is None:
            raise DataError(f"There are no images in {path}.")
        yield from itertools.chain([first], files)
    except DataError as error:
        _report(path, error, on_error)


def _report(path: str, error: DataError, on_error: OnError | None) -> None:
    if on_error is None:
        raise error
    on_error(path, error)
