"""A stage's learning curves as `metrics.jsonl`, and for TensorBoard with its settings and final scores."""

import json
import pathlib
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath

from dgjax.model.card import markdown
from dgjax.runtime import storage
from dgjax.runtime.settings import flat

EVERY = 5  # seconds


class Curves(ThreadPoolExecutor):
    """Writes on a thread of its own, so that no step waits for a disk or a bucket."""

    def __init__(self, folder: epath.Path) -> None:
        super().__init__(1)
        self.folder = folder
        self.offered_at = time.monotonic()
        self.writing: Future[None] | None = None

    def offer(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Starts a write, unless the last is recent or unfinished. If that one failed, this raises why."""
        if time.monotonic() - self.offered_at < EVERY or (self.writing and not self.writing.done()):
            return
        if self.writing:
            self.writing.result()
        self.writing = self.submit(write_curves, self.folder, list(history))
        self.offered_at = time.monotonic()


def write_curves(folder: epath.Path, history: Sequence[Mapping[str, Any]]) -> None:
    """Writes both files whole, so a resumed run repeats no step and a bucket needs no appends."""
    storage.write_bytes(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in history).encode())
    from tensorboardX.proto.event_pb2 import Event

    events = [Event(step=row["step"], wall_time=row["time"]) for row in history]
    for event, row in zip(events, history, strict=True):
        for tag in sorted(row.keys() - {"step", "time"}):
            event.summary.value.add(tag=tag, simple_value=row[tag])
    _write_events(folder / "events.out.tfevents.0.dgjax", events)


def write_outcome(folder: epath.Path, card: Mapping[str, Any]) -> None:
    """A finished stage's row in TensorBoard's table of hyper-parameters, and its card as text.

    Once the stage is scored, `card` is its result, which adds the scores on the `targets`.
    """
    from tensorboardX import summary
    from tensorboardX.proto.event_pb2 import Event

    about = flat(card["settings"]) | {name: card[name] for name in ("dataset", "sources", "seed")}
    settings = {k: v if isinstance(v, int | float) else _as_text(v) for k, v in about.items()}
    scores = {f"final/target/{name}": each["accuracy"] for name, each in card.get("targets", {}).items()}
    if card["validation_accuracy"] is not None:
        scores["final/validation"] = card["validation_accuracy"]
    # Without the first of these three, TensorBoard takes its columns from all runs, and not from one.
    _, start, end = summary.hparams(settings, scores)
    parts = [start, summary.text("card", _as_text(markdown(card))), end]
    events = [Event(step=card["steps"], wall_time=time.time(), summary=part) for part in parts]
    for tag, score in scores.items():
        events[1].summary.value.add(tag=tag, simple_value=score)
    _write_events(folder / "events.out.tfevents.1.dgjax", events)


def _as_text(value: Any) -> str:
    """A path may hold bytes that are not UTF-8."""
    return (value if isinstance(value, str) else json.dumps(value)).encode(errors="backslashreplace").decode()


def _write_events(file: epath.Path, events: Sequence[Any]) -> None:
    """tensorboardX writes a local file, so that a bucket needs no second client."""
    from tensorboardX.event_file_writer import EventsWriter

    try:
        with tempfile.TemporaryDirectory() as scratch:
            writer = EventsWriter(f"{scratch}/events")
            for event in events:
                writer.write_event(event)
            writer.close()
            (written,) = pathlib.Path(scratch).iterdir()
            file.write_bytes(written.read_bytes())  # in place, because TensorBoard keeps the file open
    except OSError as error:
        raise storage.cannot_write(file, error) from error
