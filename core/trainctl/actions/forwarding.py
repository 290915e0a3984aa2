"""Making a node's port reachable on this machine's loopback."""

from __future__ import annotations

import contextlib
import errno
import socket
import threading

from trainctl.agent.visits.tunnel import Tunnel
from trainctl.errors import TrainctlError, UsageError
from trainctl.runs.catalog import Warn
from trainctl.runs.channel import Channel, FarError
from trainctl.runs.tracker import Tracker

_LOOK_EVERY = 2.0


class Forward:
    """A port that is forwarded until `close`, or until the run ends. `port` is the local one."""

    def __init__(self, run: Tracker, port: int, local: int | None, node: int, warn: Warn) -> None:
        run.require_running("forward", node)
        self._run, self._far_port, self._node, self._warn = run.twin(), port, node, warn
        self._closed = threading.Event()
        self._listener = _listen(port, local)
        self.port: int = self._listener.getsockname()[1]
        try:
            self._channel, self._tunnel = self._connect()
        except BaseException:
            self._listener.close()
            raise
        for work in (self._carry, self._accept):
            threading.Thread(target=work, daemon=True).start()

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        self._closed.wait()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._tunnel.end()

    def _connect(self) -> tuple[Channel, Tunnel]:
        channel = self._run.visit(self._node)
        try:
            return channel, channel.tunnel(self._far_port)
        except FarError:
            channel.close()
            raise UsageError(
                f"nothing listens on port {self._far_port} of node {self._node} of run "
                f"{self._run.info.id}. If its server is still starting, try again; "
                "--node chooses another node."
            ) from None

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                accepted = self._listener.accept()[0]
                self._tunnel.add(accepted)

    def _carry(self) -> None:
        """Through broken connections and requeues."""
        while self._is_wanted():
            carrier = threading.Thread(target=self._tunnel.run, daemon=True)
            carrier.start()
            while carrier.is_alive():
                carrier.join(_LOOK_EVERY)
                if not self._is_wanted():
                    self.close()
            self._channel.close()
            self._reconnect()
        self.close()

    def _reconnect(self) -> None:
        has_warned = False
        while self._is_wanted():
            try:
                self._channel, self._tunnel = self._connect()
                return
            except TrainctlError as error:
                self._closed.wait(_LOOK_EVERY)
                if not has_warned and self._is_wanted():
                    self._warn(f"{error}; trying again until the run ends")
                has_warned = True

    def _is_wanted(self) -> bool:
        with contextlib.suppress(TrainctlError):
            return not (self._closed.is_set() or self._run.look().done)
        return True


def _listen(port: int, local: int | None) -> socket.socket:
    """Unless the user chose one, any free port will do when that number is taken here."""
    try:
        return socket.create_server(("127.0.0.1", port if local is None else local))
    except OSError as error:
        if local is None and error.errno in (errno.EADDRINUSE, errno.EACCES):
            return socket.create_server(("127.0.0.1", 0))
        raise UsageError(
            f"cannot listen on port {local} of this machine: {error.strerror}; "
            f"choose another, as in {port}:{port + 1}"
        ) from None
