"""The workers' argv, with the arguments that followed `--`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainctl.errors import UsageError
from trainctl.model.job import BASH, Expand

_TOKEN = (
    r"""(?s)(?P<literal>\\.|'[^']*')|(?P<quoted>"(?:[^"\\]|\\.)*")|(?P<comment>(?<!\S)\#[^\n]*)"""
    r"""|(?P<inner>\$\([^()]*\)|\$\{[^{}]*\})|(?P<syntax>[\n;&|<>()`'"\\])|(?P<word>\$@|.)"""
)


def worker_command(
    run: str | tuple[str | Expand, ...], args: Sequence[str], where: str
) -> tuple[str | Expand, ...]:
    if not isinstance(run, str):
        return (*run, *args)
    tokens = [(token.lastgroup, token[0]) for token in re.finditer(_TOKEN, run.strip())]
    live = (text for kind, text in tokens if kind not in ("literal", "comment"))
    if not any(re.search(r"(?<!\\)\$\{?@", text) for text in live):
        if simple := _simple_command(tokens):
            # Even with no arguments now, since a rehearsal step may add some.
            run = simple + ' "$@"'
        elif args:
            raise UsageError(
                f"{where}: `run` is more than one simple command, so the arguments after `--` "
                'have no place in it; write "$@" where they belong'
            )
    return (*BASH, run, "trainctl", *args)


def _simple_command(tokens: list[tuple[str | None, str]]) -> str | None:
    """The script less its comments, if words added to its end become its one command's."""
    kept = [(kind, text) for kind, text in tokens if kind != "comment"]
    filled = [index for index, (_, text) in enumerate(kept) if text not in (" ", "\t", "\n")]
    kept = kept[filled[0] : filled[-1] + 1] if filled else []
    if any(kind == "syntax" for kind, _ in kept):
        return None
    script = "".join(text for _, text in kept)
    words = "".join(text if kind == "word" else "_" for kind, text in kept).split()
    program = next((word for word in words if not re.match(r"\w+=", word)), None)
    return None if program in (None, "[", "[[") else script
