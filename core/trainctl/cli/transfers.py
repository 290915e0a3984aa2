"""Showing how far a transfer has come."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from trainctl.cli.output import LiveLine, say, size
from trainctl.model.fields import format_duration
from trainctl.scheduler import Progress

_WORTH_A_LINE = 10_000_000
_BAR = 20
_REDRAW_EVERY = 0.1


@contextlib.contextmanager
def sending(verb: str = "sending") -> Iterator[Progress]:
    """A bar on a terminal; in a pipe, one line for what is large."""
    live, told = LiveLine(), set()
    first: tuple[float, int] | None = None
    drawn = 0.0

    def progress(what: str, done: int, total: int) -> None:
        nonlocal first, drawn
        now = time.monotonic()
        first = first or (now, done)
        if done >= total:
            live.clear()
        elif live.enabled and now > drawn + _REDRAW_EVERY:
            drawn, rate = now, (done - first[1]) / max(now - first[0], 1e-9)
            bar = ("#" * (_BAR * done // total)).ljust(_BAR)
            pace = (
                f", {size(rate)}/s, {format_duration((total - done) // rate)} left"
                if rate > 0
                else ""
            )
            live.show(f"{verb} {what}: {size(done)} of {size(total)} [{bar}]{pace}")
        elif not live.enabled and total >= _WORTH_A_LINE and what not in told:
            told.add(what)
            say(f"{verb} {what}: {size(total)}")

    try:
        yield progress
    finally:
        live.clear()
