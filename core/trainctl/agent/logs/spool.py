"""Writing a node's log and events. A full disk costs lines, and never the job."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from ..protocol.events import (
    STAMP_LENGTH,
    AttemptStart,
    Bar,
    Body,
    Event,
    Note,
    Progress,
    Restart,
    stamp,
)
from ..protocol.failures import Failure
from ..protocol.verdicts import Verdict
from .mirror import Mirror
from .pump import prefixed
from .secrets import Masker

_REPEAT_EVERY = 500
_FAILURES_REPEATED = 5
_RESERVE = 1 << 17


class _File:
    """A file of whole lines, which is opened when it is first written."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.size = 0
        self._descriptor: int | None = None
        self._torn = False

    def append(self, data: bytes) -> bool:
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            if self._torn:
                self.size += os.write(self._descriptor, b"\n")
            written = os.write(self._descriptor, data)
        except OSError:
            return False
        self.size += written
        self._torn = written < len(data)
        return not self._torn

    def close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None


class Spool:
    """One agent's log, a file for each attempt, and its file of events."""

    def __init__(self, folder: str, node: int, masker: Masker, mirror: Mirror | None) -> None:
        os.makedirs(folder, exist_ok=True)
        self.folder = folder
        self.attempt = 0
        self.requeues = 0
        self._node = node
        self.masker = masker
        self._mirror = mirror
        self._lock = threading.RLock()
        self._stem = os.path.join(folder, f"node{node}-{int(time.time() * 1000)}")
        self._events = _File(self._stem + ".events")
        self._logs: dict[int, _File] = {}
        self._bar_file: int | None = None
        self._dropped = 0
        self._repeated: dict[type, bytes] = {}
        self._since_repeat = 0
        # Given up when the disk fills, so that the verdict still fits.
        reserve = _File(self._stem + ".reserve")
        reserve.append(os.urandom(_RESERVE))
        reserve.close()

    @property
    def paths(self) -> list[str]:
        with self._lock:
            return [file.path for file in (self._events, *self._logs.values()) if file.size]

    def write(self, source: bytes, lines: bytes) -> None:
        with self._lock:
            data = prefixed(b"%s[%s] " % (stamp(time.time()), source), lines)
            if self._dropped and self._has_room():
                dropped, self._dropped = self._dropped, 0
                self.note(f"node {self._node}'s log lacks {dropped:,} lines: its disk was full")
            if not self._log(data, keep=not self._dropped):
                if not self._dropped:
                    self.note(f"node {self._node} cannot write its log; is its disk full?")
                self._dropped += lines.count(b"\n")
            if self._mirror and self._repeated:
                self._repeat_events(lines.count(b"\n"))

    def show_bar(self, source: bytes, text: bytes) -> None:
        """Followers find it in a file that holds only the latest, or in the mirror."""
        bar = Bar(source.decode(), text.decode(errors="replace"))
        line = Event(bar, time.time(), self._node, self.attempt, self.requeues).line()
        with self._lock:
            if self._mirror:
                self._mirror.add_bytes(line)
                self._repeat_events(1)
                return
            with contextlib.suppress(OSError):
                if self._bar_file is None:
                    self._bar_file = os.open(self._stem + ".bar", os.O_WRONLY | os.O_CREAT, 0o666)
                os.pwrite(self._bar_file, line, 0)

    def say(self, text: str) -> None:
        """Put the agent's own words in the log."""
        self.write(b"node %d" % self._node, self.masker.mask(os.fsencode(text)) + b"\n")

    def note(self, text: str) -> None:
        """Warn the user."""
        self.event(Note(text))

    def event(self, body: Body) -> Event:
        """Gives it as it was written, with no secret in it."""
        with self._lock:
            event = Event(
                self._without_secrets(body), time.time(), self._node, self.attempt, self.requeues
            )
            line = event.line()
            if not self._events.append(line):
                self._release_reserve()
                self._events.append(line)
            self._log(line, keep=True)
            if isinstance(event.body, AttemptStart):
                short = event.body._replace(
                    hosts=None, failures=event.body.failures[-_FAILURES_REPEATED:]
                )
                self._repeated[AttemptStart] = event._replace(body=short).line()
            elif isinstance(event.body, Progress):
                self._repeated[Progress] = line
            return event

    def masked(self, failure: Failure) -> Failure:
        # Only free text: a secret that spells `failed` must not break the protocol.
        mask = self.masker.mask_text
        return failure._replace(message=mask(failure.message), evidence=mask(failure.evidence))

    def close(self) -> None:
        with self._lock:
            self._release_reserve()
            with contextlib.suppress(OSError):
                os.unlink(self._stem + ".bar")
            for file in (self._events, *self._logs.values()):
                file.close()

    def _without_secrets(self, body: Body) -> Body:
        """Earlier attempts' failures were masked by the members that had them."""
        if isinstance(body, Note):
            return Note(self.masker.mask_text(body.text))
        if isinstance(body, (Restart, Verdict)) and body.failure:
            return body._replace(failure=self.masked(body.failure))
        return body

    def _repeat_events(self, lines: int) -> None:
        """Whoever reads a mirror may fetch only its last lines, and must find these among them."""
        self._since_repeat += lines
        if self._since_repeat >= _REPEAT_EVERY:
            self._since_repeat = 0
            for line in self._repeated.values():
                self._log(stamp(time.time()) + line[STAMP_LENGTH:], keep=not self._dropped)

    def _log(self, data: bytes, keep: bool) -> bool:
        if self.attempt not in self._logs:
            for earlier in self._logs.values():
                earlier.close()
            self._logs[self.attempt] = _File(f"{self._stem}-attempt{self.attempt}.log")
        log = self._logs[self.attempt]
        stored = keep and log.append(data)
        if self._mirror and stored:
            self._mirror.add_range(log.path, log.size - len(data), log.size)
        elif self._mirror:
            self._mirror.add_bytes(data)
        return stored

    def _has_room(self) -> bool:
        try:
            disk = os.statvfs(os.path.dirname(self._stem))
        except OSError:
            return False
        return disk.f_bavail * disk.f_frsize > 4 * _RESERVE

    def _release_reserve(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._stem + ".reserve")
