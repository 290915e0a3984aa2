"""One bash process that stays open, and is given one script after another."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Mapping
from shlex import quote
from typing import IO, NamedTuple

import attrs

BASH = ("bash", "--norc", "-p")
"""It reads no start-up file, and takes no option or function from its environment."""
_SILENCE = 300.0
"""Seconds without a byte after which the shell is given up. Slurm's own timeouts are shorter."""


@attrs.frozen
class Reply:
    """A script's exit code and what it printed."""

    code: int
    output: bytes
    error: str

    @property
    def text(self) -> str:
        return self.output.decode(errors="surrogateescape")


class Input(NamedTuple):
    """A script's standard input: `write` gives exactly `size` bytes."""

    size: int
    write: Callable[[IO[bytes]], None]


class Shell:
    """The bash that `command` starts. Once it is gone, it raises EOFError or BrokenPipeError."""

    def __init__(self, command: list[str], env: Mapping[str, str] | None = None) -> None:
        # Not a pipe: ssh's shared connection outlives this process and would hold it open.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )
        self._end = weakref.finalize(self, _end, self._process, self._errors)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def tell(self, line: str) -> None:
        """Have the shell itself run a line, before the next script."""
        assert self._process.stdin
        self._process.stdin.write(line.encode(errors="surrogateescape") + b"\n")

    def ask(self, script: str, given: Input | None = None) -> Reply:
        """Run a script in a subshell."""
        assert self._process.stdin
        mark = os.urandom(16).hex()
        run = f"eval {quote(script)}"  # A script that does not parse must not end the shell.
        if given:  # What the script leaves unread must not be taken for commands.
            run = f"head -c {given.size} | {{ ({run}); code=$?; cat >/dev/null; exit $code; }}"
        else:
            run += " </dev/null"
        # The first mark leaves out whatever the login printed.
        self.tell(
            f"printf {mark}; {{ said=$({{ {run}; }} 2>&1 >&3 3>&-); }} 3>&1; "
            f"printf '{mark}%s {mark}%s{mark}.' $? \"$said\""
        )
        if given:
            given.write(self._process.stdin)
        self._process.stdin.flush()
        _, output, code, error, _ = self._read_until(f"{mark}.".encode()).split(mark.encode())
        return Reply(int(code), output, error.decode(errors="replace").strip())

    def _read_until(self, end: bytes) -> bytes:
        assert self._process.stdout
        descriptor, data = self._process.stdout.fileno(), bytearray()
        waiter = select.poll()
        waiter.register(descriptor, select.POLLIN)
        searched = 0
        while data.find(end, searched) < 0:
            searched = max(0, len(data) - len(end))
            if not waiter.poll(_SILENCE * 1000) or not (chunk := os.read(descriptor, 1 << 20)):
                raise EOFError
            data += chunk
        return bytes(data)

    def close(self) -> str:
        """End it, and give the last of what it printed as errors."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)  # ssh gives its reason just after its output closes
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip().splitlines()
        self._end()
        return "\n".join(said[-10:])


def _end(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout, errors):
        if stream:
            with contextlib.suppress(OSError):
                stream.close()
