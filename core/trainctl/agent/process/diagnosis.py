"""From the way a process ended, and its last lines, to a fault."""

from __future__ import annotations

import contextlib
import re
import signal
from typing import Sequence

from ..protocol.failures import Failure, FailureKind, Fault, Grade, without_escapes
from ..protocol.plan import Rule

_LINES_SEARCHED = 60
_EVIDENCE = 6000
_TRACEBACK = "Traceback (most recent call last)"
_FROM_OUTSIDE = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
_SHELL_SIGNALS = {
    128 + int(signal.Signals["SIG" + n]) for n in ("ABRT", "BUS", "KILL", "SEGV", "TERM")
}


def diagnose(
    rules: Sequence[Rule], who: str, code: int, signalled: bool, output: str, out_of_memory: bool
) -> Fault:
    """The fault of a worker or a step that failed."""
    kind: FailureKind = "exit"
    advice, message = "", f"{who} exited with code {code}"
    if signalled or code in _SHELL_SIGNALS:
        kind, message = "signal", f"{who} was killed by {_signal_name(code - 128)}"
    lines = without_escapes(output).splitlines()
    matches, unusable = _matching(rules, "\n".join(lines[-_LINES_SEARCHED:]))
    rule = min(matches, key=lambda rule: rule.echo, default=None)
    killed = code == 128 + signal.SIGKILL
    if killed and out_of_memory:
        kind, message, rule = "oom", f"{who} ran out of memory and was killed", None
        advice = "Ask for more memory, or use fewer data-loader workers or a smaller batch."
    elif rule and not (killed and rule.echo):
        kind, advice = rule.kind or kind, rule.advice
    elif unusable:
        advice = f"The rule `{unusable[0].pattern}` was not tried: the node's Python is too old."
    grade = Grade.ECHO if rule and rule.echo and not killed else Grade.WORKER
    failure = Failure(kind, message, evidence=_evidence(lines), advice=advice, exit_code=code)
    crashed = kind == "signal" and code not in _FROM_OUTSIDE
    return Fault(
        grade,
        failure,
        host_fault=bool(rule and rule.host_fault),
        unexplained=crashed and not rule and _TRACEBACK not in failure.evidence,
    )


def _matching(rules: Sequence[Rule], text: str) -> tuple[list[Rule], list[Rule]]:
    """Those that match; and those that the client's Python took, and this one refuses."""
    matches, unusable = [], []
    for rule in rules:
        try:
            if re.search(rule.pattern, text, re.MULTILINE):
                matches.append(rule)
        except re.error:
            unusable.append(rule)
    return matches, unusable


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _evidence(lines: list[str]) -> str:
    recent = [line[:500] for line in lines[-_LINES_SEARCHED:]]
    starts = [n for n, line in enumerate(recent) if _TRACEBACK in line]
    text = "\n".join(recent[starts[0] :] if starts else recent[-20:])
    return text if len(text) <= _EVIDENCE else text[-_EVIDENCE:].partition("\n")[2]


def oom_kills() -> int:
    """How many processes the kernel has killed for memory in this control group."""
    paths = []
    with contextlib.suppress(OSError, ValueError), open("/proc/self/cgroup") as file:
        for _, controllers, path in (line.rstrip("\n").split(":", 2) for line in file):
            # In a container the group is often mounted as the root.
            if "memory" in controllers.split(","):
                paths += [f"/sys/fs/cgroup/memory{at}/memory.oom_control" for at in (path, "")]
            elif not controllers:
                paths += [f"/sys/fs/cgroup{at}/memory.events" for at in (path, "")]
    for path in paths:
        with contextlib.suppress(OSError), open(path) as file:
            if match := re.search(r"^oom_kill (\d+)", file.read(), re.MULTILINE):
                return int(match[1])
    return 0
