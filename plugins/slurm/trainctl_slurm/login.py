"""The login host: where Slurm's commands run, on this machine or at the other end of `ssh`."""

from __future__ import annotations

import base64
import os
import subprocess
import threading
from collections.abc import Mapping, Sequence
from shlex import join
from typing import TYPE_CHECKING

from trainctl import Streams, TrainctlError, UnreachableError
from trainctl_slurm.shell import BASH, Input, Reply, Shell

if TYPE_CHECKING:
    from trainctl_slurm.ssh import Ssh

# All else is hidden from Slurm's commands, and so from the job. SLURM_*, SBATCH_* and SQUEUE_*
# would change what they do, and the rest is the submitter's own business.
_KEPT = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "TZ", "KRB5CCNAME"),
    *("MODULEPATH", "MODULESHOME", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"),
)
PIN_TOOLS = (
    "for tool in cat dd dirname find grep head id mkdir mv rm sed sleep stat tail tar touch wc "
    "xargs; do for tool in {/usr,}/bin/$tool; do "
    'if [[ -x $tool ]]; then hash -p "$tool" "${tool##*/}"; fi; done; done'
)
"""One line of bash, after which no look-alike on the user's PATH stands in for a plain tool."""


class LoginHost:
    """The machine on which Slurm's commands run. After a dropped connection it reconnects."""

    def __init__(
        self, ssh: str | None, ssh_args: Sequence[str] = (), cluster: str | None = None
    ) -> None:
        self.ssh = ssh
        self.cluster = cluster
        self.name = ssh or "this machine"
        self._ssh_args = ssh_args
        self._client: Ssh | None = None
        self._variables: Mapping[str, str] = {} if ssh else os.environ
        self._shell: Shell | None = None
        self._lock = threading.Lock()

    @property
    def variables(self) -> Mapping[str, str]:
        """All that the user has there, after logging in."""
        if not self._variables:
            self.run(":")
        return self._variables

    def run(self, script: str, given: Input | None = None) -> Reply:
        with self._lock:
            try:
                if self._shell is None or not self._shell.alive:
                    self._connect()
                assert self._shell
                return self._shell.ask(script, given)
            except (EOFError, BrokenPipeError):
                raise UnreachableError(self._lost(self._disconnect())) from None
            except BaseException:
                self._disconnect()  # half an answer would be taken for the next one
                raise

    def check(self, script: str, doing: str, given: Input | None = None) -> Reply:
        """Run a script that stops at its first failure, and raise if it did."""
        reply = self.run(f"set -e\n{script}", given)
        if reply.code:
            raise TrainctlError(f"could not {doing} on {self.name}: {reply.error}")
        return reply

    def attach(
        self, words: Sequence[str], *, tty: bool = False, streams: Streams = (0, 1, 2)
    ) -> int:
        """Run a command on those streams, with Slurm's commands at hand."""
        kept = self._kept(self.variables)
        if tty and "TERM" in os.environ:
            kept["TERM"] = os.environ["TERM"]
        if not self._client:
            return _call(words, streams, kept)
        kept.pop("SLURM_JWT", None)  # Other users can read a command line.
        words = ["env", "-i", *map("=".join, kept.items()), *words]
        if tty:
            return _call(self._client.command(_line(words), tty=True), streams)
        mark, (stdin, stdout, stderr) = os.urandom(16).hex().encode(), streams
        command = self._client.command(_line(words, mark))
        with subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, bufsize=0
        ) as process:
            assert process.stdout
            greeting = b""
            while not greeting.endswith(mark) and (byte := process.stdout.read(1)):
                greeting += byte
            subprocess.call(["cat"], stdin=process.stdout, stdout=stdout, stderr=stderr)
        return _shells_code(process.returncode)

    def start(self, words: Sequence[str], streams: Streams) -> int:
        """The quickest way to run a command: whatever the login prints comes before its output."""
        return _call(self._ssh().command(_line(words)) if self.ssh else words, streams)

    def _ssh(self) -> Ssh:
        from trainctl_slurm.ssh import Ssh

        self._client = self._client or Ssh(self.ssh or "", self._ssh_args)
        return self._client

    def _connect(self) -> None:
        if not self.ssh:
            self._shell = Shell(list(BASH), self._kept(os.environ))
        else:
            from trainctl_slurm.login_profile import read_profile

            self._shell = self._ssh().open_shell(_in_bash())
            self._variables, settings = read_profile(self._shell)
            self._shell.tell(f'exec /usr/bin/env -i "$BASH" {join(BASH[1:])}')
            self._shell.tell(join(["export", *map("=".join, self._kept(self._variables).items())]))
            self._shell.tell(settings)
        self._shell.tell(PIN_TOOLS)

    def _disconnect(self) -> str:
        shell, self._shell = self._shell, None
        return shell.close() if shell else ""

    def _kept(self, variables: Mapping[str, str]) -> dict[str, str]:
        kept = {name: variables[name] for name in _KEPT if name in variables}
        return {**kept, "SLURM_CLUSTERS": self.cluster} if self.cluster else kept

    def _lost(self, said: str) -> str:
        if self._client:
            return self._client.lost(said)
        return f"Slurm's commands gave no answer on this machine. {said}".strip()


def _call(words: Sequence[str], streams: Streams, env: Mapping[str, str] | None = None) -> int:
    stdin, stdout, stderr = streams
    return _shells_code(subprocess.call(words, env=env, stdin=stdin, stdout=stdout, stderr=stderr))


def _shells_code(code: int) -> int:
    return 128 - code if code < 0 else code


def _line(words: Sequence[str], mark: bytes = b"") -> str:
    """The login shell must read it, and each has characters of its own to fear."""
    script = base64.b64encode(b"printf '%s'; exec %s" % (mark, os.fsencode(join(words))))
    return _in_bash("-c", f'eval "$(echo {script.decode()} | base64 -d)"')


def _in_bash(*arguments: str) -> str:
    """A line for the user's login shell, whichever that is."""
    return join(["exec", "/usr/bin/env", *BASH, *arguments])
