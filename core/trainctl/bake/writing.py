"""Dockerfile instructions that write a file, with no build context and no here-document.

Many builders lack here-documents, Debian 12's buildah among them. So the text is given to the
image's Python as arguments, in the JSON form of RUN, which no shell and no builder expands.
"""

from __future__ import annotations

import json
import string
from urllib.parse import quote

STAGING = "/tmp/trainctl-bake"
"""Where the files are written, in a stage that is thrown away with its long history."""

_WRITER = (
    "import os, sys, urllib.parse as p; _, path, mode, *text = sys.argv; "
    "os.makedirs(os.path.dirname(path), exist_ok=True); "
    "f = open(path, mode); f.write(p.unquote_to_bytes(''.join(text))); f.close()"
)
# Some builders look for `<<` even inside JSON.
_PLAIN = string.punctuation.replace("%", "").replace("<", "") + " \n"
_LINE = 4096  # BuildKit reads no line over 64 KiB.
_COMMAND = 512 * 1024  # Linux allows 2 MiB of arguments, pointers included.


def write_file(name: str, text: str) -> str:
    """The instructions that write `text` exactly to `name` in STAGING."""
    escaped = quote(text, safe=_PLAIN, errors="surrogateescape")
    commands: list[str] = []
    for part in _cut(escaped, _COMMAND):
        start = ["python3", "-ISc", _WRITER, f"{STAGING}/{name}", "ab" if commands else "wb"]
        pieces = [piece for line in part.splitlines(keepends=True) for piece in _cut(line, _LINE)]
        lines = [json.dumps(start)[:-1], *map(json.dumps, pieces)]
        commands.append("RUN " + ", \\\n  ".join(lines) + "]")
    return "\n".join(commands)


def _cut(text: str, size: int) -> list[str]:
    """Pieces of about `size`, none of which ends inside a %XX."""
    pieces, start = [], 0
    while start < len(text):
        end = start + size
        if (escape := text.find("%", end - 2, end)) >= 0:
            end = escape
        pieces.append(text[start:end])
        start = end
    return pieces
