"""A lock that readers share. A writer that waits for a slow reader does not at once hold up the quick ones."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS, _POLL_SECONDS = 1, 0.001


class SharedLock:
    """It polls, as a condition's own lock could be held by another thread at a fork."""

    def __init__(self) -> None:
        self._gate = threading.Lock()
        self._readers: set[object] = set()

    def locked(self) -> bool:
        """Whether a reader would have to wait."""
        return self._gate.locked()

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._gate:
            self._readers.add(reader := object())
        try:
            yield
        finally:
            self._readers.remove(reader)

    @contextmanager
    def alone(self) -> Iterator[None]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._readers and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        with self._gate:
            while self._readers:
                time.sleep(_POLL_SECONDS)
            yield
