"""The one place where the agent starts a thread, so that none can die unnoticed."""

from __future__ import annotations

import threading
import time
from typing import Callable

_LIVES = 3

crashes: list[str] = []
"""The traceback of each exception that got out of a thread. The main thread ends the run on it."""


def start(work: Callable[[], object]) -> threading.Thread:
    """After an exception `work` is called again, as ending the run in good order may need it."""

    def supervised() -> None:
        for _ in range(_LIVES):
            try:
                work()
                return
            except Exception:
                crashes.append(traceback_text())
                time.sleep(0.1)

    thread = threading.Thread(target=supervised, daemon=True)
    thread.start()
    return thread


def traceback_text() -> str:
    """Of the exception that is being handled."""
    import traceback

    return traceback.format_exc()
