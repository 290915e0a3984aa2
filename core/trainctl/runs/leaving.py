"""Cancelling runs when their client is stopped, or fails."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from trainctl.errors import TrainctlError, UnreachableError
from trainctl.runs.tracker import Tracker

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PAUSES = (0.1, 1, 2)


class Signalled(SystemExit):
    """A signal has ended the client, which exits as a shell would report that."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self._name = signal.Signals(number).name

    def __str__(self) -> str:
        return f"interrupted by {self._name}"


@contextlib.contextmanager
def cancelling_on_exit(runs: Sequence[Tracker], tell: Callable[[str], None]) -> Iterator[None]:
    """However the block ends, cancel those that are live by then. `runs` may grow meanwhile."""
    is_leaving = False

    def leave(number: int, frame: object) -> None:
        nonlocal is_leaving
        if not is_leaving:  # CI sends one signal after another, and the cancel must get through.
            is_leaving = True
            raise KeyboardInterrupt if number == signal.SIGINT else Signalled(number)

    # Only the main thread gets signals, and one that is ignored, as under nohup, stays so.
    is_main = threading.current_thread() is threading.main_thread()
    caught = [each for each in _SIGNALS if is_main and signal.getsignal(each) != signal.SIG_IGN]
    before = {number: signal.signal(number, leave) for number in caught}
    try:
        yield
    finally:
        is_leaving = True
        try:
            cancel_all(runs, tell)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def cancel_all(
    runs: Sequence[Tracker], tell: Callable[[str], None], *, force: bool = False
) -> list[str]:
    """Newest first, or those that wait their turn would start. Gives the ids that it could not."""
    pauses, left, lines = iter(_PAUSES), [], []
    for run in reversed([run for run in runs if not run.record.result]):
        try:
            _cancel(run, force, pauses)
            lines.append(f"cancelling run {run.info.id}")
        except (TrainctlError, OSError) as error:
            left.append(run.info.id)
            lines.append(f"{error}\nThe run may go on; stop it with `trainctl cancel {left[-1]}`.")
    with contextlib.suppress(OSError):  # Last, as nobody may be reading.
        for line in lines:
            tell(line)
    return left


def _cancel(run: Tracker, force: bool, pauses: Iterator[float]) -> None:
    """The signal may have ended the connection to the cluster too."""
    while True:
        try:
            return run.cancel(force=force)
        except UnreachableError:
            if (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)
