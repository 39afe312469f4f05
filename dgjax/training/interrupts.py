"""Holds Ctrl-C and SIGTERM back until the loop is between steps and can save."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """Training stopped for a signal, with its work saved."""

    def __init__(self, number: int) -> None:
        super().__init__("Training was interrupted and is saved. Run the same command to continue.")
        self.number = number


class Interrupts:
    def __init__(self) -> None:
        self.received: int | None = None
        self._at_once = False
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._receive) for number in SIGNALS}
        return self

    def __exit__(self, raised: object, *details: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and not raised:  # it came after the loop's last look, and must not be lost
            signal.raise_signal(self.received)

    @property
    def urgent(self) -> bool:
        """Whether a signal is waiting and no other host has to agree to stop."""
        return self.received is not None and jax.process_count() == 1

    def _receive(self, number: int, frame: object) -> None:
        self.received = number
        if self._at_once:
            self._at_once = False
            raise Interrupted(number)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """For slow work that can be done again: a signal skips the rest of the block.

        Several hosts must stay in step, so they finish the block.
        """
        with contextlib.suppress(Interrupted):
            try:
                self._at_once = jax.process_count() == 1
                yield
            finally:
                self._at_once = False
