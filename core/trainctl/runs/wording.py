"""A run's facts in words, for the terminal and the report alike."""

from __future__ import annotations

import re
import shlex
import time

import attrs

from trainctl.agent.protocol.failures import without_escapes
from trainctl.model.fields import format_duration
from trainctl.model.job import BASH
from trainctl.model.status import Failure, RunInfo, Status

# Controls, what reorders or breaks a line, and the surrogates that stand for undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_HOSTS_SHOWN = 8


def printable(text: str) -> str:
    """One line, in which whatever a terminal would obey is spelt out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """The same for a program's output, which keeps its lines and tabs and loses its escapes."""
    pieces = re.split(r"([\n\t])", without_escapes(text))
    return "".join(piece if piece in ("\n", "\t") else printable(piece) for piece in pieces)


def elapsed(status: Status) -> str | None:
    """From when the nodes joined, or where that is not known, from the submission."""
    end = status.ended if status.done else time.time()
    last_sign = end or status.last_output  # An agent that is killed leaves no time of its end.
    if last_sign is None or not status.attempts:
        return None
    took = format_duration(max(last_sign - (status.started or status.created), 0))
    return took if end else f"over {took}"


def command(info: RunInfo) -> tuple[str, ...]:
    """A script stands for itself, without the bash that trainctl runs it with."""
    words = info.command or ()
    if words[:4] == BASH and words[5:6] == ("trainctl",):
        return (words[4].strip().removesuffix(' "$@"'), *words[6:])
    return words


def commit(info: RunInfo) -> str | None:
    if info.commit is None:
        return None
    return info.commit[:12] + (" with uncommitted changes" if info.dirty else "")


def hosts(status: Status, most: int = _HOSTS_SHOWN) -> str | None:
    names = list(dict.fromkeys(filter(None, status.hosts or ())))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more if names else None


def place(failure: Failure) -> str:
    """`node 1, rank 9, host gpu-17`, as far as it is known."""
    parts = {name: getattr(failure, name) for name in ("role", "node", "rank", "step", "host")}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)


def cause(failure: Failure) -> str:
    on = f", on {failure.host}" if failure.host else ""
    return f"{failure.message}{on} [{failure.kind}]"


def attempt_name(failure: Failure) -> str:
    """People count attempts from 1."""
    return "an attempt" if failure.attempt is None else f"attempt {failure.attempt + 1}"


def _code(status: Status) -> str:
    return ", ".join(
        f"{each.snapshot or 'none'} from attempt {each.attempt + 1}" for each in status.code or ()
    )


def _roles(status: Status) -> str:
    def one(name: str, nodes: int) -> str:
        ranks = status.ranks_of(name)
        own = hosts(attrs.evolve(status, hosts=(status.hosts or ())[ranks.start : ranks.stop]), 2)
        return f"{name} ({nodes} node{'s' * (nodes > 1)}{f', on {own}' if own else ''})"

    return ", ".join(one(name, nodes) for name, nodes in (status.roles or {}).items())


def description(status: Status) -> dict[str, str]:
    """Who ran what, where, and for how long. What is not known is left out."""
    facts = {
        "command": status.command and shlex.join(status.command),
        "commit": commit(status),
        "code": _code(status),
        "hold": None if status.is_hold else status.hold,
        "image": status.image,
        "labels": " ".join(f"{name}={value}" for name, value in (status.labels or {}).items()),
        "owner": status.owner,
        "cancelled by": status.cancelled_by,
        "roles": _roles(status),
        "hosts": hosts(status),
        "elapsed": elapsed(status),
    }
    return {name: text for name, text in facts.items() if text}
