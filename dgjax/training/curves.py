"""A stage's learning curves, as `metrics.jsonl` and as a TensorBoard event file."""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from dgjax import storage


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
