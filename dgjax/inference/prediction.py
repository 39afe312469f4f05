"""`predict` and `embed`: any number of unlabelled images, streamed through the model."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from dgjax.data import Images, arrays, find_images, load_images
from dgjax.data.batches import Example
from dgjax.data.checking import blanks
from dgjax.data.images import hash_bytes, join, range_mark
from dgjax.data.load import group_names
from dgjax.data.pixels import cache
from dgjax.data.readers.tables import TABLE_SUFFIXES
from dgjax.errors import ConfigError, DataError
from dgjax.inference import drift, features, passes
from dgjax.inference.answers import Answers, Asked
from dgjax.model import Inputs, Model
from dgjax.runtime import devices, ranges
from dgjax.runtime.console import log, progress
from dgjax.scoring.predictions import Predictions, concatenate

Paths = Any  # files, folders, PIL images, arrays or `Images`
Item = tuple[str, Callable[[], bytes]]  # an image's name, and how to read its file
OnError = Callable[[str, DataError], None]
LEAST_TO_CACHE = 8  # images. Fewer are quicker to compute than the weights are to hash


class Decoded(NamedTuple):
    path: str
    digest: int
    example: Example


class Chunk(NamedTuple):
    """Some images' predictions, whose ids are hashes of their features."""

    paths: np.ndarray
    table: Predictions
    features: np.ndarray

    def take(self, rows: np.ndarray) -> "Chunk":
        return Chunk(self.paths[rows], self.table.take(rows), self.features[rows])

    def with_sample_of(self, more: "Chunk") -> "Chunk":
        """The distinct images with the lowest ids, which are a random sample."""
        table = concatenate([self.table, more.table])
        both = Chunk(np.append(self.paths, more.paths), table, np.vstack([self.features, more.features]))
        return both.take(np.unique(table.ids, return_index=True)[1][: drift.MOST_IMAGES])


def predict(
    model: Model,
    paths: Paths,
    *,
    top_k: int = 1,
    context: Any = None,
    on_error: OnError | None = None,
    max_error: float | None = None,
    probabilities: bool = False,
    by_group: bool | str = False,
    **reading: Any,
) -> list[dict[str, Any]]:
    """One `{path, label, probability}` for each image, with `unfamiliar` and `abstain` where they are known.

    Args:
        model: The model to use.
        paths: Files, folders and tables, PIL images, arrays, or `data.target`. An array is one image or a
            batch, with its channels last, as uint8 or as floats from 0 to 1. Its paths are like `images[3]`.
        top_k: Above 1, each row also lists its `top` classes.
        context: For DA-ERM, unlabelled images from the domain.
        on_error: Is called with the path and error of a file that cannot be read, and the rest go on.
        max_error: The share of wrong answers that `abstain` aims at, by default 0.05. It holds only at a site
            whose labels the model was adapted to.
        probabilities: Adds the `probabilities` of all classes, by name.
        by_group: Gives a row for each patient, slide or clip, with its `group` and its number of `images`.
            True averages their probabilities, and a class's name takes the image that is highest in it.
        **reading: `groups`, `group_pattern` and the options for tables, as in `load_data`. `class_map`
            renames and merges the model's classes.
    """
    asked = Asked(top_k, max_error, probabilities, by_group)
    return list(predictions(model, paths, asked, context, on_error, reading))


def predictions(
    model: Model, paths: Paths, asked: Asked, context: Any, on_error: OnError | None, reading: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """`predict` as a stream, which holds one batch in memory unless it answers by group."""
    constants = _constants(model, paths, context)
    answers = Answers(model, asked, reading.pop("class_map", None))
    if reading or asked.by_group or any(path.lower().endswith(TABLE_SUFFIXES) for path in _paths(paths)):
        paths = join(read_unlabelled(model, paths, **reading))
    found = _watched(model, paths, _predicted(model, paths, constants, None if asked.by_group else on_error))
    if asked.by_group:
        yield from answers.for_groups(paths, concatenate([table for _, table in found]))
    else:
        for names, table in found:
            yield from answers.for_images(names, table)


def read_unlabelled(model: Model, given: Paths, **reading: Any) -> Sequence[Images]:
    """The model's classes tell a class's folder from a clip's."""
    spec = model.spec
    return load_images(given, labelled=False, classes=spec.classes, pixel_range=spec.pixel_range, **reading)


def _predicted(model: Model, paths: Paths, constants: Any, on_error: OnError | None) -> Iterator[Chunk]:
    for names, batch in _outputs(model, _decoded(model, paths, on_error), constants):
        finite = np.isfinite(batch["logits"]).all(1)
        for path in itertools.compress(names, ~finite):
            _report(path, passes.NotFinite(path), on_error)
        ids = np.array([hash_bytes(row.tobytes()) for row in batch["features"]], np.uint64)
        table = passes.tabulate(model, batch).replace(ids=ids, groups=ids)
        yield Chunk(np.array(names, object), table, batch["features"]).take(finite)


def _watched(model: Model, paths: Paths, chunks: Iterator[Chunk]) -> Iterator[tuple[np.ndarray, Predictions]]:
    """Passes the predictions on, and then tests a sample of each folder for drift."""
    folders = [
        os.path.join(path, "") for path in map(os.path.expanduser, _paths(paths)) if os.path.isdir(path)
    ]
    samples: dict[str, Chunk] = {}
    for chunk in chunks:
        yield chunk.paths, chunk.table
        owners = np.array([next(filter(path.startswith, folders), "") for path in chunk.paths], object)
        for folder in set(owners):
            own = chunk.take(owners == folder)
            samples[folder] = samples[folder].with_sample_of(own) if folder in samples else own
    for folder, sample in samples.items():
        if _has_shifted(model, sample, folder or paths, drift.ALPHA / len(samples)):
            log.warning(
                "%s have shifted from those that the model was %s, so its probabilities and abstentions may "
                "not hold. To measure its accuracy on them, label some with `dgjax pick`.",
                f"The images in {folder}" if folder else "These images",
                "adapted to" if "adapted" in model.card else "trained on",
            )


def _has_shifted(model: Model, sample: Chunk, given: Paths, level: float) -> bool:
    """Groups can only weaken the evidence, so they are looked for only if it would be enough without them."""

    def test(table: Predictions) -> bool:
        assert model.reference
        found = drift.compare(model.reference, table, sample.features, "adapted" in model.card)
        return min(found.p_values.values(), default=1) <= level

    if not model.reference or not test(sample.table):
        return False
    names = {}
    with contextlib.suppress(DataError):  # `predict` reads no table, so a faulty one must not stop it
        names = group_names(given, model.spec.classes)
    groups = [names.get(path, f"image {i}") for path, i in zip(sample.paths, sample.table.ids, strict=True)]
    return test(sample.table.replace(groups=np.array(groups)))


def _paths(given: Paths) -> list[str]:
    return [
        os.fspath(each)
        for each in (given if isinstance(given, list | tuple) else [given])
        if arrays.is_path(each)
    ]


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


def require_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise ConfigError(f"Expected a model, not {type(model).__name__}. Open a folder with dgjax.load.")


def _constants(model: Model, images: Any, context: Any) -> dict[str, Any]:
    require_model(model)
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
        rest = {part: tree for part, tree in model.params.items() if part not in model.spec.depths}
        model = Model(model.spec, rest, {})  # the backbones' many arrays would slow down every batch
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


def require_visible(model: Model, images: Images) -> None:
    """As `pixels` does. A few images stand for the set, whose files one camera wrote."""
    if model.spec.pixel_range is None:
        for i in range(0, len(images), len(images) // 8 + 1):
            pixels(model, images.read(i), images.path(i))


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
