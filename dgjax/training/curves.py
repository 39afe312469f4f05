"""A stage's learning curves, as `metrics.jsonl` and as a TensorBoard event file."""

import json
import struct
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath

from dgjax.runtime import storage

EVERY = 5  # seconds


class Curves(ThreadPoolExecutor):
    """Writes on a thread of its own, so that no step waits for a disk or a bucket."""

    def __init__(self, folder: epath.Path) -> None:
        super().__init__(1)
        self.folder, self.offered_at = folder, time.monotonic()
        self.writing: Future[None] | None = None

    def offer(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Starts a write, unless the last is recent or unfinished. If that one failed, this raises why."""
        if time.monotonic() - self.offered_at < EVERY or (self.writing and not self.writing.done()):
            return
        if self.writing:
            self.writing.result()
        self.writing, self.offered_at = (
            self.submit(write_curves, self.folder, list(history)),
            time.monotonic(),
        )


def write_curves(folder: epath.Path, history: Sequence[Mapping[str, Any]]) -> None:
    """Writes both files whole, so a resumed run repeats no step and a bucket needs no appends."""
    storage.write_bytes(folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in history).encode())
    events = folder / "events.out.tfevents.0.dgjax"
    try:
        events.write_bytes(_events(history))  # in place, because TensorBoard keeps the file open
    except OSError as error:
        raise storage.cannot_write(events, error) from error


def _events(history: Sequence[Mapping[str, Any]]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    def framed(event: Any) -> bytes:
        body = event.SerializeToString()
        parts = (struct.pack("<Q", len(body)), body)
        return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)

    events = [Event(file_version="brain.Event:2")]
    for row in history:
        events.append(Event(step=row["step"], wall_time=row["time"]))
        for tag in sorted(row.keys() - {"step", "time"}):
            events[-1].summary.value.add(tag=tag, simple_value=row[tag])
    return b"".join(map(framed, events))
