"""Node 0's end of the control connections. One thread, which never waits for a peer or a disk."""

from __future__ import annotations

import contextlib
import json
import queue
import selectors
import socket
import threading
import time

from ..clock import Clock
from ..plan import Json, Plan
from . import wire
from .coordinator import Coordinator

_LONGEST_GREETING = 1 << 10
_LONGEST_REPORT = 4 << 20
_GREETING_PATIENCE = 30.0
_SENDERS = 8


class _Peer:
    def __init__(self, connection: socket.socket, now: float) -> None:
        self.connection = connection
        self.since = now
        self.challenge: str | None = None
        self.greeting: Json | None = None
        self.node: int | None = None
        self.inbox = b""
        self.outbox = b""
        self.told: object = None


class Server:
    def __init__(
        self, plan: Plan, token: str, generation: int, rejoin: bool, loopback: bool
    ) -> None:
        self._plan = plan
        self._token = token
        self._loopback = loopback
        self._listener = self._bind()
        self.port: int = self._listener.getsockname()[1]
        self.parcels: dict[str, tuple[Json, str | None]] = {}
        """For each `once` step that is done, what to tell a node that asks, and a file to send."""
        self._session = wire.nonce()
        self._coordinator = Coordinator(plan, generation, rejoin, self._worker_port)
        self._clock = Clock()
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[_Peer, None] = {}
        self._peers: dict[int, _Peer] = {}
        self._directive: Json = {}
        self._encoded = b""
        self._deliveries: queue.SimpleQueue[_Peer] = queue.SimpleQueue()
        self._senders = 0
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        threading.Thread(target=self._run, daemon=True).start()

    def linger(self, patience: float) -> None:
        """Let the other nodes hang up first, so that each has the last directive."""
        deadline = time.monotonic() + patience
        while len(self._peers) > 1 and time.monotonic() < deadline:
            time.sleep(0.002)

    def _bind(self) -> socket.socket:
        ports = wire.candidate_ports(self._plan.run_id)
        for port in ports:
            if all(wire.is_free(port + n, self._loopback) for n in (wire.SPARE, wire.REHEARSAL)):
                with contextlib.suppress(OSError):
                    return wire.listen(port, self._loopback)
        raise OSError(f"none of this run's ports is free: {', '.join(map(str, ports))}")

    def _worker_port(self, attempt: int) -> int:
        ports = [self.port + n for n in range(wire.FIRST_WORKER, wire.BLOCK)]
        first = attempt % len(ports)
        ports = ports[first:] + ports[:first]
        return next((port for port in ports if wire.is_free(port, self._loopback)), ports[0])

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
        self._coordinator.tick(now)
        for peer in [p for p in self._strangers if now - p.since > _GREETING_PATIENCE]:
            self._close(peer)

    def _accept(self, now: float) -> None:
        with contextlib.suppress(OSError):
            for _ in range(256):
                connection = self._listener.accept()[0]
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peer = _Peer(connection, now)
                self._strangers[peer] = None
                self._selector.register(connection, selectors.EVENT_READ, peer)
                if len(self._strangers) > 2 * self._plan.nodes + 128:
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
            if not (self._take(peer, line, now) if peer.greeting else self._greet(peer, line)):
                return
        if len(peer.inbox) > (_LONGEST_REPORT if peer.greeting else _LONGEST_GREETING):
            self._close(peer)

    def _greet(self, peer: _Peer, line: bytes) -> bool:
        try:
            message = json.loads(line[:_LONGEST_GREETING])
            if peer.challenge is None:
                peer.challenge = wire.nonce()
                answer = wire.proof(self._token, "leader", message["challenge"])
                self._send(peer, wire.encode({"proof": answer, "challenge": peer.challenge}))
                return True
            proven = wire.proves(message, self._token, "node", peer.challenge)
        except (ValueError, KeyError, TypeError, RecursionError):
            proven = False
        if not proven:
            self._close(peer)
            return False
        peer.greeting = message
        if "fetch" in message:
            self._hand_over(peer)
            return False
        return True

    def _take(self, peer: _Peer, line: bytes, now: float) -> bool:
        assert peer.greeting
        node, session = peer.greeting["node"], peer.greeting["session"]
        report = json.loads(line) if line else None
        if peer.node is not None and self._coordinator.knows(node, session):
            self._coordinator.receive(node, report, now)
            self._send(peer, b"\n")
            return True
        generation = peer.greeting["generation"]
        if not report or not self._coordinator.admit(node, session, generation, report, now):
            self._close(peer)
            return False
        if earlier := self._peers.get(node):
            earlier.node = None
            if earlier is not peer:
                self._close(earlier)
        peer.node, self._peers[node] = node, peer
        self._strangers.pop(peer, None)
        self._publish(peer)
        return True

    def _publish(self, *also: _Peer) -> None:
        directive, turn = self._coordinator.directive(), self._coordinator.turn()
        audience = list(also)
        if directive != self._directive:
            self._directive = directive
            self._encoded = wire.encode({**directive, "leader": self._session, "turn": None})
            audience = list(self._peers.values())
        elif turn and turn[0] in self._peers:
            audience.append(self._peers[turn[0]])
        for peer in audience:
            message = self._encoded
            if turn and turn[0] == peer.node:
                message = wire.encode({**directive, "leader": self._session, "turn": turn[1]})
            if message != peer.told:
                peer.told = message
                self._send(peer, message)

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
        if peer.node is not None and peer.greeting:
            del self._peers[peer.node]
            if self._coordinator.knows(peer.node, peer.greeting["session"]):
                self._coordinator.disconnect(peer.node, self._clock.now())

    def _hand_over(self, peer: _Peer) -> None:
        self._selector.unregister(peer.connection)
        self._strangers.pop(peer, None)
        self._deliveries.put(peer)
        if self._senders < _SENDERS:
            self._senders += 1
            threading.Thread(target=self._deliver, daemon=True).start()

    def _deliver(self) -> None:
        while True:
            peer = self._deliveries.get()
            assert peer.greeting
            with contextlib.suppress(OSError, KeyError), peer.connection as connection:
                connection.settimeout(60)
                header, path = self.parcels[peer.greeting["fetch"]]
                connection.sendall(wire.encode(header))
                if path and (peer.greeting["whole"] or not header["shared"]):
                    with open(path, "rb") as file:
                        connection.sendfile(file)
