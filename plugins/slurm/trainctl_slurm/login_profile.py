"""What a login profile sets up, learnt from a shell that is then thrown away.

A profile may do anything: change options, define functions, print, read, or become another shell.
So none of our scripts ever runs in a shell that has read one.
"""

from __future__ import annotations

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
    report = f"echo {mark}; umask; {limits}; /usr/bin/env -0; echo; echo {mark}."
    reply = shell.ask(
        f"""
        PATH=$PATH:/usr/bin:/bin
        line="exec $BASH --norc -pc '"{quote(report)}"'"
        # The line also waits on the input, for a profile that reads some or starts another shell.
        log_in() {{
            {{ timeout -s KILL {_PATIENCE} "$@" <<<"$line"$'\\n'"$line"$'\\n'"$line" 2>/dev/null
                printf '\\n{mark}.\\n'; }} | LC_ALL=C sed '/^{mark}\\.$/q'
        }}
        (eval "$line")
        log_in "$BASH" -alc "$line"
        if [[ -x $SHELL && $SHELL != */bash ]]; then log_in "$SHELL" -l; fi
        """
    )
    variables: dict[str, str] = {}
    path: list[str] = []
    settings = ":"
    for section in reply.text.split(f"\n{mark}.\n"):
        *numbers, dump = section.partition(f"{mark}\n")[2].split("\n", len(_LIMITS) + 1)
        if len(numbers) > len(_LIMITS):
            variables.update(pair.partition("=")[::2] for pair in dump.split("\0") if pair)
            path = [*variables.get("PATH", "").split(":"), *path]
            settings = _settings(*numbers)
    variables["PATH"] = ":".join(dict.fromkeys(filter(None, path)))
    return Profile(variables, settings)


def _settings(umask: str, *limits: str) -> str:
    commands = (f"ulimit -S{flag} {quote(n)}" for flag, n in zip(_LIMITS, limits, strict=True))
    return f"{{ umask {quote(umask)}; {'; '.join(commands)}; }} 2>/dev/null"
