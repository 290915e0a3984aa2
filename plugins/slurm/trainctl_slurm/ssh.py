"""The user's own OpenSSH client, with one connection shared by all of trainctl's commands."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import random
import re
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from shlex import join

from trainctl import TrainctlError, UnreachableError
from trainctl_slurm.shell import Shell

_LONGEST_FOLDER = 60  # a socket's path has 104 bytes on macOS, and ssh adds 17 to ours
_LONGEST_TURN = 120.0
_PAUSES = (0.5, 1, 2, 4)
_TURNED_AWAY = "exchange_identification|Connection (reset|closed) by|MaxStartups"
"""What ssh says when sshd has too many logins under way."""


class Ssh:
    """`ssh` to one host. What the user's configuration says of sharing and timeouts stands."""

    def __init__(self, destination: str, arguments: Sequence[str]) -> None:
        self._destination = destination
        self._arguments = arguments
        self._folder = _socket_folder()
        configured = self._configuration()
        self._name = hashlib.sha256(ascii(configured).encode()).hexdigest()[:16]
        self._settings = ["RemoteCommand=none", "ClearAllForwardings=yes", "EscapeChar=none"]
        if configured.get("serveraliveinterval", "0") == "0":
            self._settings.append("ServerAliveInterval=15")
        if configured.get("connecttimeout", "none") == "none":
            self._settings.append("ConnectTimeout=30")
        if self._folder and "controlpath" not in configured and not self._refuses_sharing():
            self._settings += ["ControlMaster=auto", f'ControlPath="{self._folder / self._name}"']
            if configured.get("controlpersist", "no") == "no":
                self._settings.append("ControlPersist=10m")

    def command(self, line: str, *, tty: bool = False) -> list[str]:
        flags = [*self._arguments, *(f"-o{setting}" for setting in self._settings)]
        return ["ssh", *flags, "-t" if tty else "-T", "--", self._destination, line]

    def open_shell(self, line: str) -> Shell:
        """Nothing has been asked of it yet, so a login that is turned away can be tried again."""
        pauses = iter(_PAUSES)
        while True:
            with self._turn():
                shell = Shell(self.command(line))
                with contextlib.suppress(EOFError, BrokenPipeError):
                    shell.ask(":")
                    return shell
            said = shell.close()
            if not re.search(_TURNED_AWAY, said) or not (pause := next(pauses, None)):
                raise UnreachableError(self.lost(said))
            time.sleep(pause * random.uniform(0.5, 1.5))

    def lost(self, said: str) -> str:
        return (
            f"could not reach {self._destination} through ssh: {said or 'the connection closed'}\n"
            f"Check that `{join(['ssh', *self._arguments, self._destination])}` logs you in."
        )

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """One login at a time from this machine, as sshd drops some once ten are under way."""
        with open(self._folder / f"{self._name}.turn" if self._folder else os.devnull, "w") as lock:
            deadline = time.monotonic() + _LONGEST_TURN
            while self._folder and time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
            yield

    def _configuration(self, *flags: str) -> dict[str, str]:
        command = ["ssh", *self._arguments, *flags, "-G", "--", self._destination]
        try:
            asked = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        except FileNotFoundError:
            raise TrainctlError("the option `ssh` needs OpenSSH's client; install `ssh`") from None
        if asked.returncode:
            reason = asked.stderr.decode(errors="replace").strip()
            raise TrainctlError(f"ssh refused its configuration for {self._destination}: {reason}")
        return dict(line.partition(" ")[::2] for line in os.fsdecode(asked.stdout).splitlines())

    def _refuses_sharing(self) -> bool:
        """ssh shows "no" and "not set" alike, so it is asked with a yes that comes last."""
        own = b"Include ~/.ssh/config /etc/ssh/ssh_config"
        for flag, following in zip(self._arguments, (*self._arguments[1:], ""), strict=False):
            if flag.startswith("-F"):
                path = flag[2:] or following
                own = b"" if path == "none" else Path(path).read_bytes()
        with tempfile.NamedTemporaryFile() as file:
            file.write(own + b"\nMatch all\nControlMaster auto\nControlPath /unset\n")
            file.flush()
            configured = self._configuration("-F", file.name)
        return configured["controlmaster"] == "false" or "controlpath" not in configured


def _socket_folder() -> Path | None:
    """A short folder that no other user can enter; None where there is none to be had."""
    for parent in (os.environ.get("XDG_RUNTIME_DIR"), "/tmp"):
        folder = Path(parent or "", f"trainctl-ssh-{os.getuid()}")
        if not folder.is_absolute() or len(bytes(folder)) > _LONGEST_FOLDER:
            continue
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
        except OSError:
            continue
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77:
            return folder
    return None
