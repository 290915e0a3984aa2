"""A limit on the time that a user's regular expression may take."""

from __future__ import annotations

import contextlib
import signal
from typing import Iterator


class TooSlow(Exception):
    """The work was broken off at its limit."""


@contextlib.contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """For the main thread only. A search holds up every thread, and only a signal can end it.

    It counts the processor's time, so a busy machine or a suspended job is not too slow.
    """

    is_running = True

    def expire(*_: object) -> None:
        if is_running:  # Another thread may take the signal, and pass it on late.
            raise TooSlow

    signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
