"""A command run in a container, over the exec protocol's WebSocket."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import ssl
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from trainctl import Streams, TrainctlError, UnreachableError
from trainctl_k8s.client.api import CONNECT_SECONDS, Api
from trainctl_k8s.client.kinds import POD, dig

STDIN, STDOUT, STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_CLOSES_STDIN = "v5.channel.k8s.io"
_LONGEST_CONNECT = CONNECT_SECONDS * 3
_PING_SECONDS = 5
_NO_CONTAINER = re.compile(r'container not found|pod does not exist|pods \\?"\S+" not found')


class NoContainerError(UnreachableError):
    """The cluster's answer that the container has not started, or is no more."""


class ExecChannel:
    """A command that runs in a container, and the connection to its streams.

    The client's own `stream` has no timeout on connecting, and hides why it was refused.
    """

    def __init__(
        self,
        api: Api,
        pod: str,
        container: str,
        command: Sequence[str],
        *,
        timeout: float | None,
        tty: bool = False,
    ) -> None:
        import websocket
        from python_socks import ProxyError

        self._errors = (websocket.WebSocketException, ProxyError, OSError)
        self._pod = pod
        self.exit_code: int | None = None
        streams = {"stdin": True, "stdout": True, "stderr": not tty, "tty": tty}
        url = api.url(POD, f"{pod}/exec", {"container": container, "command": command, **streams})
        settings, proxy = api.connection.configuration, api.connection.proxy
        route: dict[str, Any] = {"http_no_proxy": ["*"]}
        if proxy:
            route = {
                "proxy_type": "socks5h" if proxy.scheme == "socks5h" else "http",
                "http_proxy_timeout": CONNECT_SECONDS,
                "http_proxy_host": proxy.host,
                "http_proxy_port": proxy.port,
                "http_proxy_auth": tuple(proxy.auth.split(":", 1)) if proxy.auth else None,
            }
        try:
            self._socket: Any = websocket.create_connection(
                "ws" + url.removeprefix("http"),
                timeout=min(timeout or _LONGEST_CONNECT, _LONGEST_CONNECT),
                header=api.connection.headers(),
                subprotocols=[_CLOSES_STDIN, "v4.channel.k8s.io"],
                sslopt=_tls(settings),
                redirect_limit=0,
                **route,
            )
        except websocket.WebSocketBadStatusException as error:
            body = error.resp_body or b""
            verb = "create" if b"cannot create" in body else "get"
            refusal = api.refusal(verb, POD, f"{pod}/exec", error.status_code, body)
            if _NO_CONTAINER.search(body.decode(errors="replace")):
                refusal = NoContainerError(str(refusal))
            raise refusal from None
        except self._errors as error:
            raise self._lost(error) from None
        self._socket.settimeout(timeout)
        self._closed = threading.Event()
        if timeout is None:  # Otherwise the answers would pass for signs of the command's life.
            threading.Thread(target=self._keep_open, daemon=True).start()

    def send(self, data: bytes, stream: int = STDIN) -> None:
        try:
            self._socket.send_binary(bytes([stream]) + data)
        except self._errors as error:
            raise self._lost(error) from None

    def close_stdin(self) -> None:
        """Servers before Kubernetes 1.30 cannot."""
        if self._socket.getsubprotocol() == _CLOSES_STDIN:
            self.send(bytes([STDIN]), _CLOSE)

    def output(self) -> Iterator[tuple[int, bytes]]:
        """What the command prints, by stream, until it has ended and `exit_code` is set."""
        while self.exit_code is None:
            try:
                frame = self._socket.recv()
            except self._errors as error:
                raise self._lost(error) from None
            if not isinstance(frame, bytes):
                raise self._lost("it was closed")
            if frame[1:] and frame[0] in (STDOUT, STDERR):
                yield frame[0], frame[1:]
            elif frame[1:] and frame[0] == _STATUS:
                self.exit_code = _exit_code(json.loads(frame[1:]))

    def close(self) -> None:
        self._closed.set()
        self._socket.shutdown()

    def _keep_open(self) -> None:
        """Proxies and load balancers close a connection that is idle."""
        with contextlib.suppress(*self._errors):
            while not self._closed.wait(_PING_SECONDS):
                self._socket.ping()

    def _lost(self, cause: object) -> UnreachableError:
        return UnreachableError(f"lost the connection to the pod {self._pod}: {cause}")


def _tls(settings: Any) -> dict[str, Any]:
    options = {
        "cert_reqs": ssl.CERT_REQUIRED if settings.verify_ssl else ssl.CERT_NONE,
        "ca_certs": settings.ssl_ca_cert,
        "certfile": settings.cert_file,
        "keyfile": settings.key_file,
        "server_hostname": settings.tls_server_name,
    }
    return {key: value for key, value in options.items() if value is not None}


def _exit_code(status: dict[str, Any]) -> int:
    if status["status"] == "Success":
        return 0
    for cause in dig(status, "details", "causes") or ():
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    said = str(status.get("message"))
    error = NoContainerError if _NO_CONTAINER.search(said) else TrainctlError
    raise error(f"the command could not be run in the pod: {said}")


def attach(channel: ExecChannel, *, tty: bool = False, streams: Streams = (0, 1, 2)) -> int:
    """Join the command to those streams, and give its exit code."""
    source = os.dup(streams[0])  # The thread below may outlive the caller's own.

    def forward_input() -> None:
        with contextlib.suppress(UnreachableError), open(source, "rb", buffering=0) as file:
            with contextlib.suppress(OSError):
                while data := file.read(1 << 16):
                    channel.send(data)
            channel.close_stdin()

    with contextlib.closing(channel), _terminal(channel) if tty else contextlib.nullcontext():
        threading.Thread(target=forward_input, daemon=True).start()
        for stream, data in channel.output():
            with open(streams[stream], "wb", closefd=False) as file:
                file.write(data)
    return channel.exit_code or 0


@contextlib.contextmanager
def _terminal(channel: ExecChannel) -> Iterator[None]:
    import termios
    import tty

    def send_size() -> None:
        with contextlib.suppress(OSError, UnreachableError):
            columns, rows = os.get_terminal_size(0)
            channel.send(json.dumps({"Width": columns, "Height": rows}).encode(), _RESIZE)

    saved = termios.tcgetattr(0)
    # In a thread, since the handler may interrupt a send that holds the socket's lock.
    handler = signal.signal(signal.SIGWINCH, lambda *_: threading.Thread(target=send_size).start())
    try:
        tty.setraw(0, termios.TCSANOW)
        send_size()
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, saved)
        signal.signal(signal.SIGWINCH, handler)
