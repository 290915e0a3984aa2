"""The variables of steps and workers: the node's, the plugins', steps' exports, and the user's."""

from __future__ import annotations

import re
from typing import Dict, Mapping, Optional, Sequence

from ..protocol.plan import Variable

Exports = Dict[str, Optional[str]]
"""What a step changed; None where it unset a variable."""

# Another launcher's idea of the job would mislead a worker, as would Slurm's of its one task.
_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?RANK|(LOCAL_|GROUP_|ROLE_)?WORLD_SIZE|MASTER_(ADDR|PORT)"
    r"|PET_\w+|TORCHELASTIC_\w+|TRAINCTL_(TOKEN|LAUNCH|GIT_COMMIT|HOSTS|ROLE_\w+|SERVICE_DIR)"
    r"|TRAINCTL_(AFTER_OUTPUT_DIR|RESULT|EXIT_CODE|FAILURE)"
    r"|SLURM_(PROCID|LOCALID|GTIDS|NTASKS|NPROCS|NTASKS_PER_NODE|TASK_PID|STEP_NUM_TASKS)"
    r"|SLURM_(STEP_)?TASKS_PER_NODE|SUBMITIT_EXECUTOR"
    r"|PMI_(RANK|SIZE|FD)|PMIX_RANK|OMPI_COMM_WORLD_\w+"
)
_OF_THE_SHELL = {"_", "SHLVL", "PWD", "OLDPWD", "SHELLOPTS", "BASHOPTS", "_trainctl_status"}
_REFERENCE = re.compile(r"\$(?:\$|\{(\w+)\})")

DUMP_END = b"\0\0"
DUMP = (
    "{ /usr/bin/env -0 2>/dev/null || compgen -e | while IFS= read -r _trainctl_name; do"
    ' printf "%s=%s\\0" "$_trainctl_name" "${!_trainctl_name-}"; done; printf "\\0"; }'
)
"""Bash that prints its exported variables for `parse_dump`."""


class UnsetError(Exception):
    """A variable that `expand` names is not set."""


def expand(text: str, env: Mapping[str, str]) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] and match[1] not in env:
            raise UnsetError(f"{match[1]} is not set, so {text!r} cannot be expanded")
        return env[match[1]] if match[1] else "$"

    return _REFERENCE.sub(value, text)


def parse_dump(data: bytes) -> dict[str, str] | None:
    """The last whole dump."""
    dumps = data.split(DUMP_END)[:-1]
    if not dumps:
        return None
    pairs = (item.partition("=") for item in dumps[-1].decode(errors="surrogateescape").split("\0"))
    return {name: value for name, _, value in pairs if name}


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> Exports:
    # Some versions of bash drop names that they cannot use themselves.
    names = (after.keys() | {name for name in before if name.isidentifier()}) - _OF_THE_SHELL
    return {name: after.get(name) for name in names if after.get(name) != before.get(name)}


def _apply(env: dict[str, str], entry: Variable) -> None:
    name, value, mode = entry.name, entry.value, entry.mode
    if mode == "unset":
        env.pop(name, None)
    elif mode == "default":
        env.setdefault(name, value)
    elif mode == "expand":
        env[name] = expand(value, env)
    elif mode in ("prepend", "append") and env.get(name):
        # Applied after every step, so it must not pile up.
        rest = f":{env[name]}:".replace(f":{value}:", ":")[1:-1]
        env[name] = ":".join(filter(None, (value, rest) if mode == "prepend" else (rest, value)))
    else:
        env[name] = value


def _is_late(entry: Variable) -> bool:
    return entry.mode == "expand" or entry.workers_only


def with_token(entries: Sequence[Variable], token: str) -> tuple[Variable, ...]:
    return tuple(e._replace(value=token, mode="set") if e.mode == "token" else e for e in entries)


class Environment:
    """The variables so far, and the changes that are laid over them for each process."""

    def __init__(
        self, base: Mapping[str, str], late: Sequence[Variable] = (), user: Sequence[Variable] = ()
    ) -> None:
        self.base = dict(base)
        self._late, self._user = late, user
        # The user's plain values come first too, so that any `expand` can name them.
        plain = [entry for entry in user if entry.mode in ("set", "unset")]
        late = [entry for entry in late if entry.name not in {e.name for e in plain}]
        self._overlay = [*plain, *late, *(entry for entry in user if entry not in plain)]

    @classmethod
    def inherited(cls, variables: Mapping[str, str]) -> Environment:
        base = {name: text for name, text in variables.items() if not _INHERITED.fullmatch(name)}
        return cls({"PYTHONUNBUFFERED": "1", **base})

    def within(
        self,
        given: Mapping[str, str],
        plugins: Sequence[Variable] = (),
        user: Sequence[Variable] = (),
    ) -> Environment:
        """A copy with further variables. A plain value replaces the recipe's earlier entry."""
        base = {**self.base, **given}
        for entry in plugins:
            if not _is_late(entry):
                _apply(base, entry)
        names = {entry.name for entry in user if entry.mode in ("set", "unset")}
        kept = (entry for entry in self._user if entry.name not in names or not entry.origin)
        return Environment(base, [*self._late, *filter(_is_late, plugins)], [*kept, *user])

    def absorb(self, exports: Exports) -> None:
        for name, value in exports.items():
            if value is None:
                self.base.pop(name, None)
            else:
                self.base[name] = value

    def for_step(self) -> dict[str, str]:
        """Without those that are only for workers, or that only a worker can expand."""
        return self._build({}, strict=False)

    def for_worker(self, ranks: Mapping[str, str]) -> dict[str, str]:
        return self._build(ranks, strict=True)

    def _build(self, extra: Mapping[str, str], strict: bool) -> dict[str, str]:
        env = {**self.base, **extra}
        env.pop("PWD", None)
        for entry in self._overlay:
            try:
                if strict or not entry.workers_only:
                    _apply(env, entry)
            except UnsetError as error:
                if strict:
                    raise UnsetError(f"env {entry.name}: {error}") from None
        return env
