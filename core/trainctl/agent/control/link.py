"""A member's end of the control connection."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
from typing import Callable

from .. import threads
from ..clock import Clock
from ..protocol.control import (
    NO_PROGRESS,
    Directive,
    Hello,
    Member,
    Past,
    Personal,
    Report,
    Roster,
    Transfer,
)
from ..protocol.events import Progress
from ..protocol.plan import Plan
from . import wire


class Link:
    """The thread that sends this member's reports and heartbeats, and reconnects."""

    def __init__(
        self,
        plan: Plan,
        token: str,
        member: Member,
        address: str,
        ports: list[int],
        on_news: Callable[[], None],
    ) -> None:
        self._plan = plan
        self._token = token
        self._member = member
        self._address = address
        self._ports = ports
        self._on_news = on_news
        self._clock = Clock()
        self._heard = 0.0
        self._closed: float | None = 0.0
        self._nudged, self._nudge = os.pipe()
        os.set_blocking(self._nudge, False)
        self._roster = Roster()
        self.report = Report()
        self.past = Past(member.requeues, member.requeues)
        self.news: tuple[Personal, Directive] | None = None
        self.port = ports[0]
        self.error = "no answer"
        self.progress: Callable[[], Progress] = lambda: NO_PROGRESS
        """Asked for each report. A change in it alone waits for the next heartbeat."""

    def open(self) -> None:
        self._heard = self._closed = self._clock.now()
        threads.start(self._run)

    def send(self, report: Report) -> None:
        """Only the main thread calls it."""
        if report != self.report:
            self.report = report
            with contextlib.suppress(BlockingIOError):
                os.write(self._nudge, b".")

    def silence(self) -> float:
        return self._clock.now() - self._heard

    def closed_for(self) -> float | None:
        closed = self._closed
        return None if closed is None else self._clock.now() - closed

    def dial(self, transfer: Transfer) -> socket.socket:
        return wire.dial(self._address, self.port, self._token, transfer)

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
        # Once the coordinator is known, only a new one can be on another port.
        known = self.news is not None and self.silence() < self._plan.heartbeat
        for port in [self.port] if known else sorted(self._ports, key=lambda p: p != self.port):
            self._clock.now()
            try:
                connection = wire.dial(self._address, port, self._token)
            except (socket.gaierror, UnicodeError) as error:
                self.error = f"its name does not resolve ({error})"
                return None
            except OSError as error:
                self.error = str(error)
                if isinstance(error, socket.timeout) and self.news is not None:
                    return None  # The network is cut: the other ports would only delay the retry.
            else:
                self.port, self.error = port, "it does not admit this node"
                return connection
        return None

    def _converse(self, connection: socket.socket) -> None:
        beat, inbox = self._plan.heartbeat, b""
        sent, standing = self._whole_report(), self.news[0] if self.news else Personal()
        connection.sendall(wire.line(Hello(self._member, self.past, sent, standing)))
        spoke = began = self._clock.now()
        # A new connection is quicker than TCP's own retries after a cut.
        while (now := self._clock.now()) - max(self._heard, began) < max(4 * beat, 10):
            if now - spoke >= beat or self.report != sent._replace(progress=NO_PROGRESS):
                report = self._whole_report()
                connection.sendall(b"\n" if report == sent else wire.line(report))
                sent, spoke = report, now
            timeout = min(1.0, max(0.0, spoke + beat - now))
            ready = _readable([connection.fileno(), self._nudged], timeout)
            if self._nudged in ready:
                os.read(self._nudged, 4096)
            if connection.fileno() in ready:
                data = connection.recv(1 << 16)
                if not data:
                    return
                *lines, inbox = (inbox + data).split(b"\n")
                for roster in map(wire.parse_roster, lines):
                    self._roster = roster or self._roster
                if directives := [line for line in lines if line.startswith(b"[")]:
                    personal, directive = wire.parse_directive(directives[-1])
                    self.news = personal, directive._replace(roster=self._roster)
                if lines:  # Last, or frozen workers might go on by news that is out of date.
                    self._heard, self._closed = self._clock.now(), None
                if directives:
                    self._on_news()

    def _whole_report(self) -> Report:
        report = self.report  # First, so that one that says `finished` has the last progress.
        return report._replace(progress=self.progress())


def _readable(descriptors: list[int], timeout: float) -> list[int]:
    # Not `select`: on member 0 of a large job the descriptors' numbers pass its limit.
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(timeout * 1000)]
