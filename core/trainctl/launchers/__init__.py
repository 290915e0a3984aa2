"""The plugins behind `launcher: ray` and `launcher: mpi`: services, a wrapper and some rules."""

from __future__ import annotations

import shlex
from pathlib import Path

_PROGRAMS = Path(__file__).parent.parent / "agent" / "standalone"


def script_of(program: str, *arguments: str) -> str:
    """Bash that becomes one of the programs in `agent/standalone`."""
    text = (_PROGRAMS / program).read_text(encoding="utf-8")
    return f'exec {shlex.join(["python3", "-I", "-S", "-c", text, *arguments])} "$@"\n'
