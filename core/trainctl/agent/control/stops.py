"""How the scheduler tells an agent to stop: by a signal, or in a file."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from typing import Callable, Sequence

from ..plan import Json, Plan
from ..process import diagnosis as failures
from ..process.guardian import STOP_SIGNALS


class Stops:
    def __init__(
        self, plan: Plan, node: int, files: Sequence[str], on_news: Callable[[], None]
    ) -> None:
        self._plan = plan
        self._node = node
        self._files = files
        self._on_news = on_news
        self._signalled = False
        self._written: Json | None = None
        self.force = False
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if files:
            self._read()
            threading.Thread(target=self._poll, daemon=True).start()

    @property
    def stop(self) -> Json | None:
        # In this order, as the handler sets both and may run between the two looks.
        if not self._signalled or self._written:
            return self._written
        return failures.stopped(self._plan, "preempted", self._node)

    def _on_signal(self, *_: object) -> None:
        self._read()
        self._signalled = True

    def _poll(self) -> None:
        # Node 0 tells the others, who need not all trouble a shared file system as often.
        pause = 0.1 if self._node == 0 else 0.5 + self._plan.nodes / 100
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
                # The thread and the handler both come here, so neither may write an old value.
                if stop := self._written or self._parse("".join(lines[:1]).split()):
                    self._written = stop
                    if "kill" in lines:
                        self.force = True

    def _parse(self, words: list[str]) -> Json | None:
        if len(words) == 2 and words[0] == "node_lost" and words[1].isdigit():
            return failures.lost(int(words[1]), "its agent died, or the scheduler gave it up")
        if words in (["cancelled"], ["time_limit"], ["preempted"]):
            return failures.stopped(self._plan, words[0], self._node)
        return None
