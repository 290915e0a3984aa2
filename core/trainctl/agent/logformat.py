"""The form of a spooled line, which the client reads too: `STAMP [SOURCE] TEXT`."""

from __future__ import annotations

import time

STAMP_LENGTH = len("2026-01-01T00:00:00.000Z ")
EVENT_TAG = b"[event] "
EVENT_VERSION = 1


def stamp(now: float) -> bytes:
    whole = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now))
    return f"{whole}.{int(now % 1 * 1000):03d}Z ".encode()
