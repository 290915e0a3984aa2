"""A spool folder on a machine that is reached through a shell."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from shlex import quote

# One for the process, so that the same question is the same script, whose answer can be kept.
_MARK = os.urandom(16).hex()


class SpoolOverShell:
    """`SpoolFiles` on a machine with GNU find and dd.

    `run` runs a bash script there and gives its output. It raises if the script fails.
    """

    def __init__(self, path: str, run: Callable[[str], bytes]) -> None:
        self._path = quote(path)
        self._run = run

    def sizes(self) -> Mapping[str, int]:
        listing = self._run(f"find {self._path} -name 'node*' -type f -printf '%s %f\\n' || true")
        entries = (line.split(" ", 1) for line in os.fsdecode(listing).splitlines())
        return {name: int(size) for size, name in entries}

    def read(self, ranges: Mapping[str, tuple[int, int]]) -> Mapping[str, bytes]:
        reads = (
            f"dd if={quote(name)} skip={offset} count={length} bs=1M status=none "
            f"iflag=skip_bytes,count_bytes; printf {_MARK}"
            for name, (offset, length) in ranges.items()
        )
        output = self._run("\n".join(["set -e", f"cd {self._path}", *reads]))
        return dict(zip(ranges, output.split(_MARK.encode()), strict=False))
