"""Running bash on a host."""

import shlex
import subprocess
import tempfile
from collections.abc import Sequence

from trainctl import TrainctlError, UnreachableError

_NO_CONNECTION = 255


def remote(shell: Sequence[str], host: str, script: str) -> list[str]:
    """A remote shell hands its last word to the login shell, so that word is quoted twice."""
    return [*shell, host, shlex.join(["bash", "-ec", script])]


def run(shell: Sequence[str], host: str, script: str, data: bytes = b"") -> bytes:
    """The script's output. Secrets go in `data`, its input: any user can read a command line."""
    # Not a pipe, which a shared ssh connection would hold open.
    with tempfile.TemporaryFile() as errors:
        try:
            done = subprocess.run(
                remote(shell, host, script), input=data, stdout=subprocess.PIPE, stderr=errors
            )
        except OSError as error:
            raise TrainctlError(f"cannot start the option `shell`: {error}") from error
        errors.seek(0)
        said = errors.read().decode(errors="replace").strip() or f"exit code {done.returncode}"
    if done.returncode == _NO_CONNECTION:
        raise UnreachableError(f"cannot reach {host}: {said}")
    if done.returncode:
        raise TrainctlError(f"a command failed on {host}: {said}")
    return done.stdout
