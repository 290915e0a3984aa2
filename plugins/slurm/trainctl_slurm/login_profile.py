"""What a login profile sets up, learnt from a shell that is then thrown away.

A profile may do anything: change options, define functions, print, read, or become another shell.
So none of our scripts ever runs in a shell that has read one.
"""

from __future__ import annotations

import logging
import os
from shlex import quote
from typing import NamedTuple

from trainctl_slurm.shell import Shell

_LIMITS = "clns"
"""The `ulimit` flags that users raise in a profile, for sbatch to pass on to their jobs."""
_PATIENCE = 120


class Profile(NamedTuple):
    """A login's variables, and a line of bash that sets its umask and limits."""

    variables: dict[str, str]
    settings: str = ":"


def read_profile(shell: Shell) -> Profile:
    """That of bash, where sites put Slurm, under that of the user's own shell."""
    mark = os.urandom(16).hex()
    limits = "; ".join(f"ulimit -S{flag}" for flag in _LIMITS)
    # Any shell reads this alike: it has no !, no backslash and no newline.
    report = f"echo {mark}; umask; {limits}; /usr/bin/env -0"
    reply = shell.ask(
        f"""
        PATH=$PATH:/usr/bin:/bin
        # The report comes down a pipe that the profile neither holds nor can redirect. The line
        # also waits on the input, for a profile that reads some or starts another shell.
        ask() (
            line="exec $BASH --norc -pc 'exec >/proc/$BASHPID/fd/9; "{quote(report)}"'"
            if [[ $2 == -*c ]]; then set -- "$@" "$line"; fi
            timeout -s KILL {_PATIENCE} "$@" <<<"$line"$'\\n'"$line"$'\\n'"$line" &>/dev/null 9>&-
            printf {mark}. >&9
        )
        {{
            ask "$BASH" -pc
            ask "$BASH" -alc
            if [[ -x $SHELL && $SHELL != */bash ]]; then ask "$SHELL" -l; fi
        }} 9>&1 | cat
        """
    )
    variables: dict[str, str] = {}
    path: list[str] = []
    settings = ":"
    for number, section in enumerate(reply.text.split(f"{mark}.")[:-1]):
        *numbers, dump = section.partition(f"{mark}\n")[2].split("\n", len(_LIMITS) + 1)
        if len(numbers) > len(_LIMITS):
            variables.update(pair.partition("=")[::2] for pair in dump.split("\0") if pair)
            path = [*variables.get("PATH", "").split(":"), *path]
            settings = _settings(*numbers)
        else:
            name = variables.get("SHELL") if number == 2 else "bash"
            logging.getLogger("trainctl").warning(
                "`%s -l` on the login host ends or hangs before it runs a command, so what its "
                "profile sets is missing",
                name,
            )
    variables["PATH"] = ":".join(dict.fromkeys(filter(None, path)))
    return Profile(variables, settings)


def _settings(umask: str, *limits: str) -> str:
    commands = (f"ulimit -S{flag} {quote(n)}" for flag, n in zip(_LIMITS, limits, strict=True))
    return f"{{ umask {quote(umask)}; {'; '.join(commands)}; }} 2>/dev/null"
