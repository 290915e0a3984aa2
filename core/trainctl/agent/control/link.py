"""A node's end of the control connection. Its thread reconnects, and sends the heartbeats."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import threading
import time
from typing import Any, Callable

from ..clock import Clock
from ..plan import Json, Plan
from . import wire


class Link:
    def __init__(
        self,
        plan: Plan,
        token: str,
        identity: Json,
        host: str,
        ports: list[int],
        report: Json,
        on_news: Callable[[], None],
    ) -> None:
        self._plan = plan
        self._token = token
        self._identity = {**identity, "session": wire.nonce()}
        self._host = host
        self._ports = ports
        self._on_news = on_news
        self._clock = Clock()
        self._heard = 0.0
        self._closed: float | None = 0.0
        self._nudged, self._nudge = os.pipe()
        os.set_blocking(self._nudge, False)
        self.report = {**wire.FIRST_REPORT, **report}
        self.directive: Json | None = None
        self.port = ports[0]
        self.error = "no answer"
        self.output: Callable[[], int] = lambda: 0
        """Counts what the workers have printed."""
        threading.Thread(target=self._run, daemon=True).start()

    def update(self, **fields: Any) -> None:
        """Change the report. Only the main thread calls it."""
        report = {**self.report, **fields}
        if report != self.report:
            self.report = report
            with contextlib.suppress(BlockingIOError):
                os.write(self._nudge, b".")

    def silence(self) -> float:
        return self._clock.now() - self._heard

    def closed_for(self) -> float | None:
        closed = self._closed
        return None if closed is None else self._clock.now() - closed

    def dial(self, greeting: Json) -> socket.socket:
        return wire.dial(self._host, self.port, self._token, greeting)

    def _run(self) -> None:
        pause = 0.005
        while True:
            heard = self._heard
            connection = self._connect()
            if connection:
                with connection, contextlib.suppress(OSError):
                    self._converse(connection)
            if self._heard != heard:
                pause, self._closed = 0.005, self._clock.now()
                self._on_news()
            time.sleep(pause)
            pause = min(pause * 1.3, self._plan.heartbeat / 3)

    def _connect(self) -> socket.socket | None:
        # Once node 0 is known, only a new one can be on another port.
        known = self.directive is not None and self.silence() < self._plan.heartbeat
        for port in [self.port] if known else sorted(self._ports, key=lambda p: p != self.port):
            self._clock.now()
            try:
                connection = wire.dial(self._host, port, self._token, self._identity)
            except (socket.gaierror, UnicodeError) as error:
                self.error = f"its name does not resolve ({error})"
                return None
            except OSError as error:
                self.error = str(error)
                if isinstance(error, socket.timeout) and self.directive is not None:
                    return None  # The network is cut: the other ports would only delay the retry.
            else:
                self.port, self.error = port, "it does not admit this node"
                return connection
        return None

    def _converse(self, connection: socket.socket) -> None:
        beat, inbox = self._plan.heartbeat, b""
        sent: Json | None = None
        spoke = began = self._clock.now()
        # A new connection is quicker than TCP's own retries after a cut.
        while (now := self._clock.now()) - max(self._heard, began) < max(4 * beat, 10):
            report = {**self.report, "output": self.output()}
            due = now - spoke >= beat
            if due or sent is None or {**report, "output": 0} != {**sent, "output": 0}:
                connection.sendall(b"\n" if report == sent else wire.encode(report))
                sent, spoke = report, now
            timeout = min(1.0, max(0.0, spoke + beat - now))
            ready = _readable([connection.fileno(), self._nudged], timeout)
            if self._nudged in ready:
                os.read(self._nudged, 4096)
            if connection.fileno() in ready:
                data = connection.recv(1 << 16)
                if not data:
                    return
                self._heard, self._closed = self._clock.now(), None
                *lines, inbox = (inbox + data).split(b"\n")
                if news := [line for line in lines if line]:
                    self.directive = json.loads(news[-1])
                    self._on_news()


def _readable(descriptors: list[int], timeout: float) -> list[int]:
    # Not `select`: on node 0 of a large job the descriptors' numbers pass its limit.
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(timeout * 1000)]
