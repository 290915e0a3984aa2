"""Finding out whether a service or a role is ready on this node."""

from __future__ import annotations

import socket
from typing import Callable, Mapping, Sequence

from ..process import tree
from ..process.children import Child
from ..process.node import Node
from ..process.scripts import bash
from ..protocol.failures import Failure, Fault, Grade
from ..protocol.plan import Ready

LOOK_EVERY = 0.05
_LONGEST_PAUSE = 2.0
_AFTER_ITS_END = 5.0
"""A program may start a daemon and exit."""
_EVIDENCE_LINES = 20


class Probe:
    """The tries of one `ready`, ever further apart, until one passes or the time is up."""

    def __init__(
        self,
        node: Node,
        who: str,
        ready: Ready,
        children: Sequence[Child],
        env: Mapping[str, str],
        cwd: str,
        addresses: Sequence[str],
    ) -> None:
        """`children` are what should get ready, and its port may be at any of `addresses`."""
        self._node = node
        self._who = who
        self._ready = ready
        self._children = children
        self._addresses = addresses
        self._start: Callable[[str], Child] = lambda script: node.processes.start(
            bash("-c", script), env, cwd, None
        )
        self._began = self._due = node.processes.clock.now()
        self._ended: float | None = None
        self._try: Child | None = None
        self._said = ""
        self.passed = False

    @property
    def notice(self) -> str:
        """For a wait that has grown long."""
        limit = f"{self._ready.timeout:g}s"
        return f"{self._who} has yet to {self._condition}; the job waits for that for up to {limit}"

    @property
    def _condition(self) -> str:
        port = self._ready.port
        return f"listen on port {port}" if port else "pass its `ready` script"

    @property
    def waited(self) -> float:
        return self._node.processes.clock.now() - self._began

    def is_over(self) -> bool:
        """Try again, if that is due."""
        now = self._node.processes.clock.now()
        if self._try and self._try.code is not None:
            self._said = self._node.processes.pump.flush(self._try.stream)
            self.passed, self._try = not self._try.code, None
        if not (self.passed or self._try) and now >= self._due:
            self._due = now + min(max(self.waited / 30, LOOK_EVERY), _LONGEST_PAUSE)
            if self._ready.run:
                self._try = self._start(self._ready.run)
            else:
                self.passed = any(map(self._listens, self._addresses))
        if self._children and all(child.code is not None for child in self._children):
            self._ended = self._ended or now
        has_ended = self._ended is not None and now > self._ended + _AFTER_ITS_END
        return self.passed or has_ended or self.waited > self._ready.timeout

    def close(self) -> None:
        if self._try and self._try.code is None:
            tree.kill_family(self._try.pid)

    def fault(self) -> Fault:
        """Another attempt would only wait as long again."""
        node, ready = self._node, self._ready
        message = f"{self._who} did not {self._condition} within {ready.timeout:g}s"
        advice = "Check `ready`. If it only needs longer, raise `ready.timeout`."
        if self._ended:
            message = f"{self._who} ended, and did not {self._condition}"
            advice = "Check `ready`, and that the program stays in the foreground."
        elif ready.port and self._listens("localhost"):
            advice = "It listens on loopback alone, where no other node can reach it. Use 0.0.0.0."
        said = "".join(node.processes.pump.flush(child.stream) for child in self._children[:1])
        lines = (said + self._said).splitlines()[-_EVIDENCE_LINES:]
        evidence = "\n".join(line[:300] for line in lines)
        return Fault(
            Grade.FINAL, Failure("step", message, node.index, evidence=evidence, advice=advice)
        )

    def _listens(self, address: str) -> bool:
        try:
            with socket.create_connection((address, self._ready.port or 0), timeout=1) as link:
                return bool(link.getsockname() != link.getpeername())  # Linux can call itself.
        except OSError:
            return False
