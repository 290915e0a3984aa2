"""The coordinator's end of the control connections."""

from __future__ import annotations

import contextlib
import json
import resource
import selectors
import socket
import time
from typing import Callable

from .. import threads
from ..clock import Clock
from ..protocol.codec import decode
from ..protocol.control import (
    Directive,
    Handshake,
    Hello,
    Member,
    Personal,
    Report,
    Roster,
    Transfer,
)
from ..protocol.plan import Plan
from . import wire
from .coordinator import Coordinator
from .desk import Desk
from .ports import REHEARSAL, SPARE, WorkerPorts, candidate_ports
from .run_state import Ways

_LONGEST_REPORT = 4 << 20
_HANDSHAKE_PATIENCE = 30.0
_OWN_FILES = 32


class _Peer:
    """One connection: a stranger's, until it has proved the token and been admitted."""

    def __init__(self, connection: socket.socket, address: str, now: float) -> None:
        self.connection = connection
        self.address = address[len("::ffff:") :] if address.startswith("::ffff:") else address
        self.since = now
        self.challenge: str | None = None
        self.proven = False
        self.member: Member | None = None
        self.inbox = b""
        self.outbox = b""
        self.personal: Personal | None = None
        self.packed_personal = b""
        self.told = b""
        self.roster: Roster | None = None


def _require_open_files(nodes: int) -> None:
    limit, needed = resource.getrlimit(resource.RLIMIT_NOFILE)[0], nodes + _OWN_FILES
    if 0 <= limit < needed:
        message = f"it needs {needed} open files for {nodes} nodes, and `ulimit -n` is {limit}"
        raise OSError(message)


class Server:
    """The thread that feeds the coordinator. It never waits for a peer or a disk.

    A connection that asks for a transfer goes to `on_transfer`, which must not wait either.
    """

    def __init__(
        self,
        plan: Plan,
        digest: str,
        own: Member,
        token: str,
        ways: Ways,
        loopback: bool,
        on_transfer: Callable[[socket.socket, Transfer], None],
    ) -> None:
        self._plan = plan
        self._token = token
        self._loopback = loopback
        self._on_transfer = on_transfer
        _require_open_files(plan.members)
        self._listener = self._bind()
        self.port: int = self._listener.getsockname()[1]
        self.coordinator = Coordinator(
            plan, digest, own, ways, WorkerPorts(self.port, loopback), time.time
        )
        self._desk = Desk(self.coordinator, plan)
        self._clock = Clock()
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[_Peer, None] = {}
        self._peers: dict[int, _Peer] = {}
        self._directive: Directive | None = None
        self._packed = b""
        self._roster, self._roster_line = Roster(), wire.line(Roster())
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        threads.start(self._run)

    def linger(self, patience: float) -> None:
        """Let the other members hang up first, so that each has the last directive."""
        deadline = time.monotonic() + patience
        while len(self._peers) > 1 and time.monotonic() < deadline:
            time.sleep(0.002)

    def _bind(self) -> socket.socket:
        ports = candidate_ports(self._plan.run_id, self._plan.ports)
        for port in ports:
            if all(wire.is_free(port + n, self._loopback) for n in (SPARE, REHEARSAL)):
                with contextlib.suppress(OSError):
                    return wire.listen(port, self._loopback)
        tried = ", ".join(map(str, ports))
        raise OSError(f"none of this run's ports is free: {tried}. `ports` sets their range")

    def _run(self) -> None:
        ticked = 0.0
        while True:
            ready = self._selector.select(0.2)
            now = self._clock.now()
            for key, events in ready:
                if key.data is None:
                    self._accept(now)
                    continue
                if events & selectors.EVENT_WRITE:
                    self._send(key.data, b"")
                if events & selectors.EVENT_READ:
                    self._receive(key.data, now)
            if now - ticked >= 0.2:
                ticked = now
                self._tick(now)
            self._publish()

    def _tick(self, now: float) -> None:
        self.coordinator.tick(now)
        self._desk.tick(now)
        for peer in [p for p in self._strangers if now - p.since > _HANDSHAKE_PATIENCE]:
            self._close(peer)

    def _accept(self, now: float) -> None:
        with contextlib.suppress(OSError):
            for _ in range(256):
                connection, address = self._listener.accept()
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peer = _Peer(connection, address[0], now)
                self._strangers[peer] = None
                self._selector.register(connection, selectors.EVENT_READ, peer)
                if len(self._strangers) > 2 * self._plan.members + 128:
                    self._close(next(iter(self._strangers)))

    def _receive(self, peer: _Peer, now: float) -> None:
        try:
            data = peer.connection.recv(1 << 16)
            if not data:
                raise ConnectionError
        except BlockingIOError:
            return
        except OSError:
            self._close(peer)
            return
        *lines, peer.inbox = (peer.inbox + data).split(b"\n")
        for line in lines:
            if peer.member:
                read_on = self._take(peer, line, now)
            else:
                read_on = self._admit(peer, line, now) if peer.proven else self._greet(peer, line)
            if not read_on:
                return
        if len(peer.inbox) > (_LONGEST_REPORT if peer.proven else wire.LONGEST_HANDSHAKE):
            self._close(peer)

    # Each of the next three takes one line, and says whether to read on.

    def _greet(self, peer: _Peer, line: bytes) -> bool:
        try:
            message = wire.parse_handshake(line)
            if peer.challenge is None:
                peer.challenge = wire.nonce()
                proof = wire.proof(self._token, "coordinator", message.challenge)
                self._send(peer, wire.line(Handshake(peer.challenge, proof)))
                return True
            peer.proven = wire.proves(message, self._token, "member", peer.challenge)
        except ValueError:
            pass
        if not peer.proven:
            self._close(peer)
            return False
        if message.transfer:
            self._selector.unregister(peer.connection)
            self._strangers.pop(peer, None)
            self._on_transfer(peer.connection, message.transfer)
            return False
        if message.request:
            self._strangers.pop(peer, None)
            now = self._clock.now()
            self._desk.take(message.request, lambda reply: self._send(peer, wire.line(reply)), now)
            return False
        return True

    def _admit(self, peer: _Peer, line: bytes, now: float) -> bool:
        hello = decode(Hello, json.loads(line))
        member = hello.member._replace(address=peer.address if hello.member.index else None)
        if not self.coordinator.admit(hello._replace(member=member), now):
            self._close(peer)
            return False
        if earlier := self._peers.get(member.index):
            earlier.member = None
            self._close(earlier)
        peer.member, self._peers[member.index] = member, peer
        self._strangers.pop(peer, None)
        self._publish(peer)
        return True

    def _take(self, peer: _Peer, line: bytes, now: float) -> bool:
        assert peer.member
        if not self.coordinator.has(peer.member):  # It was given up, and may ask to join anew.
            self._close(peer)
            return False
        report = decode(Report, json.loads(line)) if line else None
        self.coordinator.receive(peer.member.index, report, now)
        self._send(peer, b"\n")
        return True

    def _publish(self, *also: _Peer) -> None:
        directive, turn = self._desk.added_to(self.coordinator.directive()), self.coordinator.turn()
        audience = list(also)
        if directive != self._directive:
            self._directive, self._packed = directive, wire.packed(directive)
            audience = list(self._peers.values())
        elif turn and turn[0] in self._peers:
            audience.append(self._peers[turn[0]])
        if (roster := self.coordinator.roster) is not self._roster:
            self._roster, self._roster_line = roster, wire.line(roster)
        for peer in audience:
            assert peer.member
            if peer.roster is not self._roster:
                peer.roster = self._roster
                self._send(peer, self._roster_line)
            personal = self.coordinator.personal(peer.member.index)
            if personal != peer.personal:
                peer.personal, peer.packed_personal = personal, wire.packed(personal)
            elif peer.told is self._packed:
                continue
            peer.told = self._packed
            self._send(peer, wire.directive_line(peer.packed_personal, self._packed))

    def _send(self, peer: _Peer, data: bytes) -> None:
        waited, peer.outbox = bool(peer.outbox), peer.outbox + data
        try:
            peer.outbox = peer.outbox[peer.connection.send(peer.outbox) :]
        except BlockingIOError:
            pass
        except OSError:  # The next read closes it.
            peer.outbox = b""
        if waited != bool(peer.outbox) and peer.connection.fileno() >= 0:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if peer.outbox else 0)
            self._selector.modify(peer.connection, events, peer)

    def _close(self, peer: _Peer) -> None:
        if peer.connection.fileno() < 0:
            return
        self._selector.unregister(peer.connection)
        peer.connection.close()
        self._strangers.pop(peer, None)
        if peer.member:
            del self._peers[peer.member.index]
            if self.coordinator.has(peer.member):
                self.coordinator.disconnect(peer.member.index, self._clock.now())
