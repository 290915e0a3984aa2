"""The two streams: results and the job's output on stdout, trainctl's own words on stderr."""

from __future__ import annotations

import json
import os
import re
import select
import sys
import time
from collections.abc import Sequence
from typing import Any

import attrs
import click

from trainctl.model.status import Failure, Status
from trainctl.runs.wording import elapsed, place, printable, printable_lines

_COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan", "pending": "yellow"}
_EVIDENCE_LINES_AFTER_A_RUN = 20
_NOT_ONE_CELL = re.compile("[^ -~\u2580-\u259f]")
"""All but ASCII, and the blocks of which progress bars are made."""


class Styled(str):
    """Text whose only escapes are trainctl's own colours. All other text has its spelt out."""


def say(text: str) -> None:
    click.echo(text if isinstance(text, Styled) else printable_lines(text), err=True)


def warn(text: str) -> None:
    say(Styled(f"{click.style('warning:', fg='yellow', bold=True)} {printable_lines(text)}"))


def begin_json() -> None:
    """From here on, an error must not add a second JSON value."""
    click.get_current_context().meta["trainctl.json_begun"] = True


def print_json(value: Any) -> None:
    begin_json()
    click.echo(json.dumps(value, indent=2))


def print_status_json(status: Status) -> None:
    print_json(attrs.asdict(status))


def write_all(descriptor: int, data: bytes) -> None:
    """Unbuffered, and whole even where another program has made the terminal non-blocking."""
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def coloured(state: str, reason: str = "") -> Styled:
    detail = f": {one_line(reason)}" if reason else ""
    return Styled(click.style(state, fg=_COLOURS.get(state)) + detail)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[c if isinstance(c, Styled) else printable(c) for c in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (w - _width(cell)) for cell, w in zip(row, widths, strict=True))
        click.echo("  ".join(cells).rstrip())


def _width(cell: str) -> int:
    return len(click.unstyle(cell))


def ago(moment: float) -> str:
    seconds = max(time.time() - moment, 0)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit} ago"
    return f"{seconds:.0f}s ago"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def headline(status: Status) -> Styled:
    verb = "" if status.state in ("succeeded", "failed") else "was " if status.done else "is "
    text = printable(
        f"{'hold' if status.is_hold else 'run'} {status.id} ({status.name}) {verb}"
    ) + coloured(status.state)
    if status.state == "failed":
        text += f" with exit code {status.exit_code}"
    if status.cancelled_by and status.cancelled_by != status.owner:
        text += f" by {printable(status.cancelled_by)}"
    if status.attempts > 1 and status.done:
        text += f" after {status.attempts} attempts"
    elif status.attempts > 1:
        text += f", in attempt {status.attempts}"
    if status.state == "succeeded" and (took := elapsed(status)):
        text += f" in {took}"
    return Styled(f"{text}: {one_line(status.reason)}" if status.reason else text)


def explanation(run_id: str | None, failure: Failure, *, brief: bool = False) -> str:
    """The first cause, where it arose, its evidence, and what to try."""
    lines = [f"  cause: {failure.message} [{failure.kind}]"]
    if where := place(failure):
        lines.append(f"  where: {where}")
    evidence = failure.evidence.rstrip().split("\n") if failure.evidence.strip() else []
    if brief and len(evidence) > _EVIDENCE_LINES_AFTER_A_RUN and failure.kind != "hang":
        more = f"... (`trainctl why {run_id}` shows all)"
        evidence = [more, *evidence[-_EVIDENCE_LINES_AFTER_A_RUN:]]
    lines += [f"    | {line}" for line in evidence]
    if failure.advice:
        lines.append(f"  try:   {failure.advice}")
    if run_id and failure.node is not None:
        lines.append(f"  logs:  trainctl logs {run_id} --node {failure.node}")
    return printable_lines("\n".join(lines))


def say_result(status: Status) -> None:
    say(headline(status))
    if status.failure:
        say(explanation(status.id, status.failure, brief=True))


class LiveLine:
    """The last line of a terminal, redrawn in place. It shows nothing on a pipe."""

    def __init__(self) -> None:
        self.enabled = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._shown = ""

    def show(self, text: str) -> None:
        if not self.enabled or text == self._shown or not _in_foreground():
            return
        self._shown = text
        # A line that wrapped could not be taken back.
        room = (os.get_terminal_size(2).columns or 80) - 1
        cells = _NOT_ONE_CELL.sub("?", printable(re.sub(r"[\n\t]", " ", text)))
        fitted = cells[:room].encode(sys.stderr.encoding, "replace")
        write_all(2, b"\r\x1b[K\x1b[2m" + fitted + b"\x1b[0m")

    def clear(self) -> None:
        if self._shown:
            self._shown = ""
            write_all(2, b"\r\x1b[K")


def _in_foreground() -> bool:
    """A job put in the background must not draw over the shell's prompt."""
    try:
        return os.tcgetpgrp(2) == os.getpgrp()
    except OSError:  # not this process's controlling terminal
        return True
