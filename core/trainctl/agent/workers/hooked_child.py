"""A worker or a successor under `warm_start`, and what its hook has told the agent."""

from __future__ import annotations

import os
import queue
import socket
import time
from typing import Any, NamedTuple

from .. import threads
from ..process.children import Processes
from ..protocol.codec import Json
from .hook import channel


class Launch(NamedTuple):
    """All that starts one worker."""

    words: list[str]
    env: dict[str, str]
    cwd: str
    source: str
    """What its lines are logged under."""
    objection: str | None = None
    """Why it can have no successor."""


class Import(NamedTuple):
    """A library that the program imported."""

    name: str
    setting: Json
    """What the program had set by then. Only the hook reads it, and it may hold secrets."""
    memory: int


class HookedChild:
    """A process and the agent's end of its channel. A successor's output is not logged."""

    def __init__(self, processes: Processes, launch: Launch, role: str) -> None:
        self._processes = processes
        self._outbox: queue.SimpleQueue[tuple[object, ...]] = queue.SimpleQueue()
        self.launch = launch
        self.python: int | None = None
        """The id of the process that has loaded the hook."""
        self.imports: list[Import] = []
        self.last_import = time.monotonic()
        self.asked = self.ahead = 0
        """The imports that it has been asked to make ahead, and those that it has made."""
        self.complaints: list[tuple[Any, ...]] = []
        """Its messages BAR and NOTE, until the main thread takes them."""
        self._socket, theirs = socket.socketpair()
        descriptor = channel.out_of_the_way(theirs.detach())
        env = {**launch.env, channel.VARIABLE: f"{role} {descriptor}"}
        source = launch.source if role == channel.WORKER else None
        try:
            self.child = processes.start(launch.words, env, launch.cwd, source, [descriptor])
        finally:
            os.close(descriptor)
        self._reader = threads.start(self._read)
        threads.start(self._write)

    def send(self, *message: object) -> None:
        self._outbox.put(message)

    def hear_out(self) -> None:
        """Take in the last words of one that has ended."""
        self._reader.join(1)

    def _read(self) -> None:
        while message := channel.receive(self._socket.fileno()):
            if message[0] == channel.HELLO:
                self.python, self.imports = message[1], []
            elif message[0] == channel.IMPORT:
                self.imports.append(Import(*message[1:]))
                self.last_import = time.monotonic()
            elif message[0] == channel.AHEAD:
                self.ahead += 1
            else:
                self.complaints.append(message)
            self._processes.wake()
        self._outbox.put(())

    def _write(self) -> None:
        """In a thread, as a successor does not listen while it loads a module."""
        while message := self._outbox.get():
            channel.send(self._socket.fileno(), *message)
        self._socket.close()
