"""Writing a node's log and events. A full disk costs lines, and never the job."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any

from ..protocol.events import EVENT_TAG, EVENT_VERSION, stamp
from .mirror import Mirror
from .pump import prefixed
from .secrets import Masker

_RESERVE = 1 << 17


class _File:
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
    def __init__(self, folder: str, node: int, masker: Masker, mirror: Mirror | None) -> None:
        os.makedirs(folder, exist_ok=True)
        self.attempt = 0
        self.requeues = 0
        self._node = node
        self._masker = masker
        self._mirror = mirror
        self._lock = threading.RLock()
        self._stem = os.path.join(folder, f"node{node}-{int(time.time() * 1000)}")
        self._events = _File(self._stem + ".events")
        self._logs: dict[int, _File] = {}
        self._dropped = 0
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

    def say(self, text: str) -> None:
        """Put the agent's own words in the log."""
        self.write(b"node %d" % self._node, self._masker.mask(os.fsencode(text)) + b"\n")

    def note(self, text: str) -> None:
        """Warn the user."""
        self.event("note", text=text)

    def event(self, kind: str, **fields: Any) -> None:
        with self._lock:
            line = self.event_line(kind, **fields)
            if not self._events.append(line):
                self._release_reserve()
                self._events.append(line)
            self._log(line, keep=True)

    def event_line(self, kind: str, **fields: Any) -> bytes:
        now = time.time()
        common = {"node": self._node, "attempt": self.attempt, "requeues": self.requeues}
        event = {"v": EVENT_VERSION, "type": kind, "time": now, **common, **self._masked(fields)}
        return stamp(now) + EVENT_TAG + json.dumps(event, separators=(",", ":")).encode() + b"\n"

    def close(self) -> None:
        with self._lock:
            self._release_reserve()
            for file in (self._events, *self._logs.values()):
                file.close()

    def _masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        # Only free text: a secret that spells `failed` must not break the protocol.
        masked = dict(fields)
        for name in fields.keys() & {"text", "message", "evidence"}:
            masked[name] = self._masker.mask_text(fields[name])
        if fields.get("failure"):
            masked["failure"] = self._masked(fields["failure"])
        return masked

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
