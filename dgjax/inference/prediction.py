"""`predict`: labels for any number of unlabelled files, streamed through the model."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from dgjax.data import Images, blanks, find_images
from dgjax.data.pixels import cache
from dgjax.errors import ConfigError, DataError
from dgjax.inference import passes
from dgjax.model import Model
from dgjax.runtime import devices, storage
from dgjax.runtime.console import log, progress

Paths = storage.PathLike | Iterable[storage.PathLike]
OnError = Callable[[str, DataError], None]


def predict(
    model: Model, paths: Paths, *, top_k: int = 1, context: Any = None, on_error: OnError | None = None
) -> list[dict[str, Any]]:
    """One `{path, label, probability}` for each image in the given files and folders.

    With `top_k` above 1, each also lists its `top` classes. An unreadable file raises `DataError`,
    unless there is an `on_error(path, error)` to hear of it; then the rest go on. `context` is for
    DA-ERM: files or folders of unlabelled images from the domain.
    """
    return list(predictions(model, paths, top_k=top_k, context=context, on_error=on_error))


def predictions(
    model: Model, paths: Paths, *, top_k: int = 1, context: Any = None, on_error: OnError | None = None
) -> Iterator[dict[str, Any]]:
    """`predict` as a stream, which holds one batch in memory."""
    if top_k < 1:
        raise ConfigError(f"top_k must be at least 1, not {top_k}.")
    constants = passes.conditioning(model, None, read_context(model, context))
    for path, (logits, _) in _outputs(passes.logits_and_mean_mask, model, paths, on_error, constants):
        p = np.exp(passes.log_softmax(logits))
        ranked = np.argsort(-p, kind="stable")[:top_k]
        top = [{"label": model.spec.classes[k], "probability": float(p[k])} for k in ranked]
        yield {"path": path, **top[0], **({"top": top} if top_k > 1 else {})}


def read_context(model: Model, context: Any) -> np.ndarray | None:
    """A domain's context, from its `Images` or from paths to its files."""
    if context is None or not model.spec.head.adapts or isinstance(context, np.ndarray):
        return context
    if isinstance(context, Images):
        return passes.context_of(model, context)
    return np.mean([row for _, row in _outputs(Model.context, model, context, None, {})], 0)


def _outputs(
    forward: passes.Forward, model: Model, paths: Paths, on_error: OnError | None, constants: Any
) -> Iterator[tuple[str, Any]]:
    images, size = _decoded(model, paths, on_error), passes.batch_size(model)
    model, multiple = devices.replicate(model), devices.mesh().size
    rows = 0
    while chunk := list(itertools.islice(images, size)):
        names, arrays = zip(*chunk, strict=True)
        rows = rows or -(-len(chunk) // multiple) * multiple  # a few files need no full batch
        batch = np.stack([*arrays, *[arrays[-1]] * (rows - len(chunk))])[devices.own_rows(rows)]
        outputs = jax.device_get(
            passes.compiled(forward)(model, devices.assemble({"image": batch}), constants)
        )
        for i, name in enumerate(names):
            yield name, jax.tree.map(lambda array, i=i: array[i], outputs)


def _decoded(model: Model, paths: Paths, on_error: OnError | None) -> Iterator[tuple[str, np.ndarray]]:
    def read(path: str) -> np.ndarray | DataError:
        try:
            content = storage.resolve(path).read_bytes()
            return cache.prepare(
                content, path, model.spec.image_size, model.spec.resize, model.spec.pixel_range
            )
        except OSError as error:
            return DataError(f"Cannot read {path}: {error.strerror}.")
        except DataError as error:
            return error

    files = iter(progress(_files(paths, on_error), desc="predict", unit="image"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        while chunk := list(itertools.islice(files, passes.batch_size(model))):
            for path, result in zip(chunk, pool.map(read, chunk), strict=True):
                if isinstance(result, DataError):
                    _report(path, result, on_error)
                else:
                    _warn_if_blank(path, result)
                    yield path, result


def _warn_if_blank(path: str, image: np.ndarray) -> None:
    if image.max() <= blanks.DARK or np.ptp(image, axis=(0, 1)).max() <= blanks.BLANK:
        log.warning(
            "%s is blank or nearly black to this model, so its label means little. If it has more than 8 "
            "bits, train with data.pixel_range set to their range.",
            path,
        )


def _files(paths: Paths, on_error: OnError | None) -> Iterator[str]:
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.fspath(given)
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
