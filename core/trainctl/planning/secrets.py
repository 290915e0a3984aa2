"""Read the values of secrets on the submitter's machine, and keep them out of the plan."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from trainctl.errors import UsageError
from trainctl.model.job import Job, Secret
from trainctl.model.plan import Plan

MAX_SECRET_BYTES = 64 * 1024
_SHORTEST_SOUGHT = 8  # A shorter value turns up in other text by chance.
_SHORTEST_ASSIGNED = 4
_TO_FILL_IN = (
    r"[<\[{]*(\w{2}[_-])?(your|insert|paste|replace)[ _-][a-z _-]+[>\]}]*"
    r"|<[a-z _-]+here>|change[_-]?me"
)
_NO_SECRET = (
    _TO_FILL_IN + r"|<[a-z _-]+>|\{\{.*\}\}|\$\{\w+\}|(\w{,4}[_-])?(x{3,}|\*{3,}|\.{3})|todo"
)


def read_secrets(job: Job) -> dict[str, str]:
    """The values that the submitter supplies: all but those that a cluster's Secret holds."""
    found = {secret: _read(secret) for secret in job.secrets if not secret.secret}
    missing = [secret for secret, value in found.items() if not value and not secret.optional]
    if missing:
        first = missing[0]
        state = f"its file {first.file} is missing or empty" if first.file else "it is not set"
        others = f" (nor is {', '.join(s.name for s in missing[1:])})" if missing[1:] else ""
        raise UsageError(
            f"the secret {first.name} is needed, but {state}{others}; export it, bind it in the "
            f"target, or write {{name: {first.name}, optional: true}}"
        )
    values = {secret.name: value for secret, value in found.items() if value}
    url = values.get(name := job.notify.url if job.notify else "")
    if url and not re.match(r"https?://[^/@]+(/|$)", url.strip()):
        raise UsageError(
            f"the secret {name}, for `notify`, must be an http or https URL with no login in it"
        )
    return values


def _read(secret: Secret) -> str | None:
    if not secret.file:
        return os.environ.get(secret.name)
    try:
        with open(secret.file, "rb") as file:
            data = file.read(MAX_SECRET_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(
            f"cannot read the secret {secret.name} from {secret.file}: {error.strerror}"
        ) from error
    if len(data) > MAX_SECRET_BYTES or b"\0" in data:
        raise UsageError(
            f"the secret {secret.name} becomes a variable, so {secret.file} must be text "
            f"(not UTF-16) of at most {MAX_SECRET_BYTES // 1024} KiB"
        )
    return data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def sought_values(job: Job, shortest: int = _SHORTEST_SOUGHT) -> Iterator[tuple[Secret, str]]:
    """The secrets whose values can be looked for in other text."""
    for secret, value in _values_at_hand(job):
        if len(value) >= shortest:
            yield secret, value


def sought_in_code(job: Job) -> dict[str, str]:
    """Texts that would give a secret away, each with the secret's name."""
    texts: dict[str, str] = {}
    for secret, value in sought_values(job, _SHORTEST_ASSIGNED):
        if _is_placeholder(secret.name, value):  # A README may well show the same one.
            continue
        # A short value or a plain word, such as `postgres`, is in many files by chance.
        if len(value) < _SHORTEST_SOUGHT or re.fullmatch("[a-z]{,15}", value):
            texts |= {f"{secret.name}{how}{value}": secret.name for how in ("=", '="', ": ")}
        else:
            texts[value] = secret.name
    return texts


def placeholder_warnings(job: Job) -> list[str]:
    names = [
        secret.name for secret, value in _values_at_hand(job) if _is_placeholder(secret.name, value)
    ]
    names += [
        name
        for name, value in job.env.items()
        if isinstance(value, str) and re.fullmatch(_TO_FILL_IN, value.strip(), re.IGNORECASE)
    ]
    return [f"{name} looks like a placeholder; set it to the real value" for name in names]


def _is_placeholder(name: str, value: str) -> bool:
    return value == name or bool(re.fullmatch(_NO_SECRET, value, re.IGNORECASE))


def _values_at_hand(job: Job) -> Iterator[tuple[Secret, str]]:
    """Less the space around them."""
    for secret in job.secrets:
        value = ""
        # A pipe can be read only once, and submitting reports a file that cannot be read.
        if not secret.file or os.path.isfile(secret.file):
            with contextlib.suppress(UsageError):
                value = (_read(secret) or "").strip()
        if value:
            yield secret, value


def refuse_leaks(plan: Plan) -> None:
    """A plan is stored and shown, so a secret pasted into it would be too."""
    for secret, value in sought_values(plan.job):
        for part, holder in _parts(plan).items():
            if any(value in text for text in texts_in(holder)):
                raise UsageError(
                    f"the value of the secret {secret.name} is written out in {part}, where it "
                    f"would be stored and shown; have the program read ${secret.name}, or write "
                    f"{{expand: '${{{secret.name}}}'}}"
                )


def _parts(plan: Plan) -> dict[str, Any]:
    steps = [step for phase in plan.steps.values() for step in phase]
    return {
        "the command": plan.command,
        **{f"the role {role.name}": role for role in plan.roles},
        "the image": plan.job.image,
        "the job's name": plan.job.name,
        "the options": plan.options,
        "the labels": plan.labels,
        "the mounts": [mount.options for mount in plan.mounts],
        "a plugin's resources": plan.pieces,
        **{f"{v.name} ({v.origin})": v.value for v in (*plan.env, *plan.user_env)},
        **{f"{s.name} ({s.origin})": (s.run, s.ready) for s in (*steps, *plan.services)},
        **{f"{w.name} ({w.origin})": w.run for w in plan.wrappers},
    }


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from texts_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from texts_in(item)
    elif attrs.has(type(value)):
        fields = attrs.asdict(value, recurse=False)
        yield from texts_in([item for name, item in fields.items() if name != "origin"])
