"""The user's name and state folder, and writing to it safely."""

from __future__ import annotations

import os
from pathlib import Path


def state_home() -> Path:
    """`$TRAINCTL_HOME`, or else the user's state folder."""
    if given := os.environ.get("TRAINCTL_HOME"):
        return Path(given).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("trainctl")


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, readable by its owner alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def login_name() -> str:
    """The name by which this user owns runs."""
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())
