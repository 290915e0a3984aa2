"""A client's end of a visit to a node, or to wherever a run's files are."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import select
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from trainctl.agent.protocol.codec import decode, encode
from trainctl.agent.protocol.requests import SERVE, Reply, Request
from trainctl.agent.visits import serving
from trainctl.agent.visits.serving import CHUNK, HELLO, Message, read_message, write_message
from trainctl.agent.visits.tunnel import Tunnel
from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.scheduler import Progress, Streams
from trainctl.snapshot.store import Blob

_FROM_INPUT = "import sys; s = sys.stdin.buffer; exec(s.read(int(s.readline())))"
"""A program that runs the one on its input, which is too long for some command lines."""
_NO_SUCH_PROGRAM = 127
_QUOTED = 1000
_SILENCE = 120.0
_FIRST_WORD = 1800.0
"""A pod may have to start for it, or a user to log in."""
_FAREWELL = 5.0


class FarError(TrainctlError):
    """An OSError at the other end."""

    def __init__(self, text: str, errno: int | None) -> None:
        super().__init__(text)
        self.errno = errno


class _Answers(io.RawIOBase):
    """A pipe that ends with its command, even if ssh's shared connection holds it open."""

    def __init__(self, descriptor: int, has_ended: threading.Event) -> None:
        self._file = io.FileIO(descriptor)
        self._has_ended = has_ended
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self.patience: float | None = _FIRST_WORD

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        began = time.monotonic()
        while not self._poll.poll(200):
            if self._has_ended.is_set() and not self._poll.poll(0):
                return 0
            if self.patience and time.monotonic() > began + self.patience:
                raise TimeoutError(f"nothing came for {self.patience:g}s")
        return self._file.readinto(buffer) or 0

    def close(self) -> None:
        self._file.close()
        super().close()


class _Command(threading.Thread):
    """The thread in which a scheduler runs the other end."""

    def __init__(self, execute: Callable[[Streams], int], stdin: int, stdout: int) -> None:
        super().__init__(daemon=True)
        self._execute, self._streams = execute, (stdin, stdout)
        self.has_ended = threading.Event()
        self.code: int | None = None
        self.error: Exception | None = None
        self.said = ""

    def run(self) -> None:
        with tempfile.TemporaryFile() as errors:
            try:
                self.code = self._execute((*self._streams, errors.fileno()))
            except Exception as error:
                self.error = error
            errors.seek(0)
            self.said = errors.read().decode(errors="replace").strip()[-_QUOTED:]
        self.has_ended.set()
        for descriptor in self._streams:
            os.close(descriptor)


class Channel:
    """Calls to agent/visits. It connects in the background, so other work can go on meanwhile.

    After UnreachableError it is of no further use.
    """

    def __init__(self, name: str, execute: Callable[[Streams], int], opening: bytes = b"") -> None:
        """`name` is for errors, as in `run abc`."""
        (stdin, ours), (theirs, stdout) = os.pipe(), os.pipe()
        for descriptor in (ours, theirs):  # Only Linux can; it spares `cp` many switches.
            with contextlib.suppress(AttributeError, OSError):
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, CHUNK)
        self._name = name
        self._command = _Command(execute, stdin, stdout)
        self._raw = _Answers(theirs, self._command.has_ended)
        self._answers: IO[bytes] = io.BufferedReader(self._raw, 1 << 16)
        self._questions: IO[bytes] = open(ours, "wb")  # noqa: SIM115
        self._questions.write(opening)
        self._questions.flush()
        self._is_greeted = False
        self._command.start()
        self._leave = weakref.finalize(self, _leave, self._questions, self._answers)

    @classmethod
    def to_output(cls, name: str, execute: Callable[[str, Streams], int]) -> Channel:
        """`execute` runs a Python program where there may be no agent."""
        program = Path(serving.__file__).read_bytes()
        opening = b"%d\n%s" % (len(program), program)
        return cls(name, lambda streams: execute(_FROM_INPUT, streams), opening)

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_open(self) -> bool:
        return self._leave.alive and not self._command.has_ended.is_set()

    def close(self) -> None:
        """It waits a moment, as the scheduler may have a helper to remove."""
        if self._leave.alive:
            self._leave()
            self._command.has_ended.wait(_FAREWELL)

    def call(self, name: str, *arguments: object) -> Any:
        with self._guarded():
            write_message(self._questions, {"call": name, "arguments": arguments})
            return self._result(read_message(self._answers)[0])

    def messages(self, name: str, *arguments: object) -> Generator[Message]:
        """Those of a call that sends many. They must all be taken."""
        with self._guarded():
            write_message(self._questions, {"call": name, "arguments": arguments})
            while not {"result", "error"} & (message := read_message(self._answers))[0].keys():
                yield message
            self._result(message[0])

    def ask(self, request: Request) -> Reply:
        """Put a request to the coordinator, which must be on this node."""
        try:
            return decode(Reply, self.call("ask", encode(request)))
        except FarError as error:
            raise UnreachableError(f"the agent of {self._name} does not answer: {error}") from None

    def send(self, blobs: Sequence[Blob], progress: Progress) -> None:
        """Those that the node lacks."""
        by_digest = {blob.digest: blob for blob in blobs}
        missing = [by_digest[digest] for digest in self.call("missing", list(by_digest))]
        done, total = 0, sum(blob.size for blob in missing)
        for blob in missing:
            with open(blob.path, "rb") as file, self._guarded():
                write_message(self._questions, {"call": "put", "arguments": [blob.digest]})
                while chunk := file.read(CHUNK):
                    write_message(self._questions, {}, chunk)
                    progress("code", done := done + len(chunk), total)
                write_message(self._questions, {})
                self._result(read_message(self._answers)[0])

    def tunnel(self, port: int) -> Tunnel:
        self.call("forward", port)
        self._raw.patience = None
        return Tunnel(self._answers, self._questions)

    def _result(self, fields: dict[str, Any]) -> Any:
        if "error" in fields:
            raise FarError(f"{self._name}: {fields['error']}", fields["errno"])
        return fields["result"]

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            while not self._is_greeted:
                if not (line := self._answers.readline()):
                    raise EOFError
                self._is_greeted = line == HELLO
            self._raw.patience = _SILENCE
            yield
        except (EOFError, BrokenPipeError, TimeoutError, ValueError) as error:
            self.close()
            raise self._loss(error) from None
        except FarError:
            raise
        except BaseException:  # Half an answer would be taken for the next one.
            self._leave()
            raise

    def _loss(self, error: Exception) -> Exception:
        command = self._command
        if command.error:
            return command.error
        if command.code == _NO_SUCH_PROGRAM and SERVE in command.said:
            return UsageError(
                f"{self._name} was started by an older trainctl, whose agent cannot do this. "
                "Runs that you start now can, and `trainctl exec` enters this one."
            )
        reason = command.said or str(error) or f"the connection ended with code {command.code}"
        return UnreachableError(f"{self._name} gave no answer: {reason}")


def _leave(questions: IO[bytes], answers: IO[bytes]) -> None:
    """With a last word, as Kubernetes before 1.30 cannot pass on the end of an input."""
    with contextlib.suppress(OSError, ValueError):
        os.set_blocking(questions.fileno(), False)
        write_message(questions, {})
    with contextlib.suppress(OSError):
        questions.close()
    answers.close()
