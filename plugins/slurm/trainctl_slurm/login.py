"""The login host: one bash that stays open, on this machine or at the other end of `ssh`."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from shlex import join, quote, split
from typing import IO

import attrs

from trainctl import TrainctlError, UnreachableError

# All else is hidden from Slurm's commands, and so from the job. SLURM_*, SBATCH_* and SQUEUE_*
# would change what they do, and the rest is the submitter's own business.
_KEPT = (
    "PATH|HOME|USER|LOGNAME|SHELL|LANG|TZ|KRB5CCNAME|MODULEPATH|MODULESHOME"
    "|SLURM_CONF|SLURM_CONF_SERVER|SLURM_JWT"
)
# One line, as a login shell of the csh family cannot pass on more.
_PRELUDE = (
    'set +eu; unalias -a; for name in $(compgen -A function); do unset -f "$name"; done; '
    f'for name in $(compgen -e); do case $name in {_KEPT}) ;; *) export -n "$name" ;; esac; done; '
)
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


class LoginHost:
    """The machine on which Slurm's commands run. After a dropped connection it reconnects."""

    def __init__(self, ssh: str | None, ssh_args: Sequence[str] = ()) -> None:
        self.ssh = ssh
        self.name = ssh or "this machine"
        self._ssh_args = ssh_args
        self._ssh_command: list[str] | None = None
        self._shell: _Shell | None = None
        self._lock = threading.Lock()

    def run(self, script: str) -> Reply:
        with self._lock:
            if self._shell is None or not self._shell.alive:
                # Only a login shell is sure to have Slurm on its PATH.
                self._shell = _Shell(self._command("bash -l" if self.ssh else "bash"))
            shell = self._shell
            try:
                return shell.ask(script)
            except (EOFError, OSError):
                raise UnreachableError(self._lost(shell.close())) from None
            except BaseException:
                shell.close()  # half an answer would be taken for the next one
                raise

    def check(self, script: str, doing: str) -> Reply:
        """Run a script that stops at its first failure, and raise if it did."""
        reply = self.run(f"set -e\n{script}")
        if reply.code:
            raise TrainctlError(f"could not {doing} on {self.name}: {reply.error}")
        return reply

    def send(self, script: str, write: Callable[[IO[bytes]], None], doing: str) -> None:
        """Run one line of bash on the data that `write` gives."""
        command = self._command(f"bash -c {quote(script)}")
        with tempfile.TemporaryFile() as errors:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=errors
            )
            assert process.stdin
            try:
                with contextlib.suppress(BrokenPipeError), process.stdin:
                    write(process.stdin)
            finally:
                code = process.wait()
            if code == 255 and self.ssh:
                raise UnreachableError(self._lost(_text_of(errors)))
            if code:
                raise TrainctlError(f"could not {doing} on {self.name}: {_text_of(errors)}")

    def attach(self, words: Sequence[str], *, tty: bool) -> int:
        """Run a command on this process's standard streams."""
        script = f"{_PRELUDE}{'export TERM; ' if tty else ''}exec {join(words)}"
        if self.ssh:
            # Hide the profile's greeting, which would end up in the command's output.
            login = join(["bash", "-lc", f"exec >&3 3>&-; {script}"])
            script = f"exec {login} 3>&1 >/dev/null"
        code = subprocess.call(self._command(join(["bash", "-c", script]), tty=tty))
        return 128 - code if code < 0 else code

    def _command(self, line: str, *, tty: bool = False) -> list[str]:
        if not self.ssh:
            return split(line)
        if self._ssh_command is None:
            from trainctl_slurm.ssh import ssh_command

            self._ssh_command = ssh_command(self.ssh, self._ssh_args)
        return [*self._ssh_command, "-t" if tty else "-T", "--", self.ssh, line]

    def _lost(self, said: str) -> str:
        if not self.ssh:
            return f"Slurm's commands gave no answer on this machine. {said}".strip()
        return (
            f"could not reach {self.ssh} through ssh: {said or 'the connection closed'}\n"
            f"Check that `{join(['ssh', *self._ssh_args, self.ssh])}` logs you in."
        )


class _Shell:
    """One bash process, which is given one script after another."""

    def __init__(self, command: list[str]) -> None:
        # Not a pipe: ssh's shared connection outlives this process and would hold it open.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors
        )
        self._end = weakref.finalize(self, _end, self._process, self._errors)
        self._first = _PRELUDE

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, script: str) -> Reply:
        assert self._process.stdin
        mark = os.urandom(16).hex()
        # The first mark leaves out whatever the login printed. `eval` keeps a script that does
        # not parse from ending the shell.
        request = (
            f"{self._first}printf {mark}\n"
            f"{{ said=$(eval {quote(script)} 2>&1 >&3 3>&- </dev/null); }} 3>&1\n"
            f"printf '{mark}%s {mark}%s{mark}.' $? \"$said\"\n"
        )
        self._first = ""
        self._process.stdin.write(request.encode(errors="surrogateescape"))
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
        """End it, and give what it printed as errors."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)  # ssh gives its reason just after its output closes
        said = _text_of(self._errors)
        self._end()
        return said


def _end(process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
    process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout, errors):
        if stream:
            with contextlib.suppress(OSError):
                stream.close()


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-10:])
