"""Refusing to pack a file that holds a secret's value."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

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
    values = os.fsencode("\0".join(sorted(secrets.values())))
    # Slow and salted, so that the memo does not give a weak password away.
    salt = hashlib.pbkdf2_hmac("sha256", values, os.fsencode(root), 10_000)
    known = set(memo.read_text().split()) if memo.exists() else set()
    passed = set()
    for paths, key in groups:
        mark = hashlib.sha256(salt + key.encode()).hexdigest()[:32] if key else None
        for path in paths if mark not in known else ():
            is_file = stat.S_ISREG(entries[path].st_mode)
            if is_file and (name := _secret_in(os.path.join(root, path), secrets)):
                raise UsageError(
                    f"{os.path.join(root, path)} holds the value of the secret {name}, and would "
                    "be sent and stored with the code. List the file in .trainctlignore; the job "
                    f"gets the value as ${name}."
                )
        if mark:
            passed.add(mark)
    if passed != known:
        write_private(memo, "\n".join(passed))


def _secret_in(path: str, secrets: Mapping[str, str]) -> str | None:
    forms = {os.fsencode(value): name for name, value in secrets.items()}
    overlap, window = max(map(len, forms)), b""
    try:
        with open(path, "rb") as file:
            while chunk := file.read(_CHUNK):
                window = window[-overlap:] + chunk
                if found := [name for form, name in forms.items() if form in window]:
                    return found[0]
    except OSError:  # Packing says what is wrong with it.
        return None
    return None
