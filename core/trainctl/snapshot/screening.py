"""Refusing to pack a file that holds a secret's value."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from trainctl.agent.logs.secrets import Spellings
from trainctl.errors import UsageError
from trainctl.home import write_private
from trainctl.snapshot.listing import Entries

_CHUNK = 1 << 20


def screen(
    root: str,
    entries: Entries,
    groups: Iterable[tuple[Sequence[str], str | None]],
    secrets: Mapping[str, str],
    memo: Path,
) -> None:
    """`groups` are paths, each with the key of their state. `memo` keeps those that have passed."""
    values = os.fsencode("\0".join(sorted(secrets)))
    # Slow and salted, so that the memo does not give a weak password away.
    salt = hashlib.pbkdf2_hmac("sha256", values, os.fsencode(root), 10_000)
    known = set(memo.read_text().split()) if memo.exists() else set()
    find, passed = _finder(secrets), set()
    for paths, key in groups:
        mark = hashlib.sha256(salt + key.encode()).hexdigest()[:32] if key else None
        for path in paths if mark not in known else ():
            is_file = stat.S_ISREG(entries[path].st_mode)
            if is_file and (name := find(os.path.join(root, path))):
                raise UsageError(
                    f"{os.path.join(root, path)} holds the value of the secret {name}, and would "
                    "be sent and stored with the code. Take it out, or list the file in "
                    f".trainctlignore; the job gets the value as ${name}. If it is no secret, "
                    "move it from `secrets` to `env`."
                )
        if mark:
            passed.add(mark)
    if passed != known:
        write_private(memo, "\n".join(passed))


def _finder(secrets: Mapping[str, str]) -> Callable[[str], str | None]:
    """A function that gives the name of a secret that a file holds."""
    sought = [
        (name, Spellings(text), os.fsencode(text), text.encode("utf-16-le", "replace"))
        for text, name in secrets.items()
    ]
    overlap = max(2 * spellings.longest for _, spellings, _, _ in sought)

    def find(path: str) -> str | None:
        window = b""
        # Packing says what is wrong with a file that cannot be read.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            while chunk := file.read(_CHUNK):
                window = window[-overlap:] + chunk
                for name, spellings, plain, wide in sought:
                    if plain in window or wide in window or spellings.mask(window) != window:
                        return name
        return None

    return find
