"""Time for timeouts."""

from __future__ import annotations

import threading
import time

_LONGEST_GAP = 3.0


class Clock:
    """A count of the seconds that this process has been awake. Read it about once a second.

    A suspended job or a sleeping laptop must not wake to find that every timeout has passed.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = time.monotonic()
        self._elapsed = 0.0

    def now(self) -> float:
        with self._lock:
            real = time.monotonic()
            self._elapsed += min(real - self._last, _LONGEST_GAP)
            self._last = real
            return self._elapsed
