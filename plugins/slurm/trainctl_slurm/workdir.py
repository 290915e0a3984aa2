"""The option `workdir`, with the login host's variables filled in."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from shlex import quote

from trainctl import UsageError, state_home
from trainctl_slurm.login import LoginHost
from trainctl_slurm.options import SlurmOptions

_VARIABLE = re.compile(r"(^~(?=/|$)|\$\{\w+\}|\$\w+)")
_STATE = "~/.local/state/trainctl/slurm"


def workdir_on(host: LoginHost, options: SlurmOptions) -> str:
    return os.path.normpath(_filled(_typed(host, options), lambda name: _value(host, name), str))


def everyones_workdirs(host: LoginHost, options: SlurmOptions) -> str:
    """One word of bash: a glob, where the option names the user."""

    def word(name: str) -> str:
        return "*" if name in ("USER", "LOGNAME") else quote(_value(host, name))

    return _filled(_typed(host, options), word, quote)


def assumed(text: str | None, options: SlurmOptions) -> str:
    """A path, or with None the default `workdir`, where the login host cannot be asked."""

    def value(name: str) -> str:
        placeholder = f"<{name} on {options.ssh or 'the cluster'}>"
        return placeholder if options.ssh else os.environ.get(name, placeholder)

    if text is None and not options.ssh:
        return str(state_home() / "slurm")
    return os.path.normpath(re.sub("^<", "/<", _filled(text or _STATE, value, str)))


def _typed(host: LoginHost, options: SlurmOptions) -> str | None:
    """None stands for this machine's state folder."""
    if options.workdir or not host.ssh:
        return options.workdir
    if host.variables.get("TRAINCTL_HOME"):
        return "$TRAINCTL_HOME/slurm"
    return "$XDG_STATE_HOME/trainctl/slurm" if host.variables.get("XDG_STATE_HOME") else _STATE


def _filled(text: str | None, value: Callable[[str], str], plain: Callable[[str], str]) -> str:
    if text is None:
        return plain(str(state_home() / "slurm"))
    return "".join(
        value("HOME" if part == "~" else part.strip("${}")) if index % 2 else plain(part)
        for index, part in enumerate(_VARIABLE.split(text))
    )


def _value(host: LoginHost, name: str) -> str:
    if not (value := host.variables.get(name)):
        raise UsageError(f"`workdir` names ${name}, which is not set on {host.name}")
    return value
