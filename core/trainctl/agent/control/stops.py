"""How the scheduler tells an agent to stop: by a signal, or in a file."""

from __future__ import annotations

import contextlib
import signal
import time
from typing import Callable, Sequence

from .. import threads
from ..process.guardian import STOP_SIGNALS
from ..protocol.failures import Fault
from ..protocol.plan import Plan
from ..protocol.stops import KILL, StopWord, parse_stop, stopped


class Stops:
    """The first order to stop that this member has had, and whether to skip the grace."""

    def __init__(
        self, plan: Plan, index: int, files: Sequence[str], on_news: Callable[[], None]
    ) -> None:
        self._plan = plan
        self._index = index
        self._files = files
        self._on_news = on_news
        self._signalled = False
        self._written: Fault | None = None
        self.force = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if files:
            self._read()
            threads.start(self._poll)

    @property
    def stop(self) -> Fault | None:
        # In this order, as the handler sets both and may run between the two looks.
        if not self._signalled or self._written:
            return self._written
        return stopped(StopWord.PREEMPTED, self._index, self._plan.signal_number)

    @property
    def signalled(self) -> bool:
        return self._signalled

    def _on_signal(self, *_: object) -> None:
        self._read()
        self._signalled = True

    def _poll(self) -> None:
        # Member 0 tells the others, who need not all trouble a shared file system as often.
        pause = 0.1 if self._index == 0 else 0.5 + self._plan.nodes / 100
        while not self.force:
            time.sleep(pause)
            before = self._written
            self._read()
            if self._written != before or self.force:
                self._on_news()

    def _read(self) -> None:
        for path in self._files:
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                lines = file.read(4096).splitlines()
                order = parse_stop("".join(lines[:1]), self._index, self._plan.signal_number)
                # The thread and the handler both come here, so neither may write an old value.
                if stop := self._written or order:
                    self._written = stop
                    if KILL in lines:
                        self.force = True
