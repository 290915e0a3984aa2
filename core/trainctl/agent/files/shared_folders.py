"""Folders that hold the runs of several users."""

from __future__ import annotations

import contextlib
import os
import stat

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def make_shared_folder(path: str) -> None:
    """Make it and its parents, so that whoever could have made them can add to them."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    make_shared_folder(parent)
    with contextlib.suppress(OSError):  # Whatever writes there next says what is wrong.
        os.mkdir(path)
        if (mode := stat.S_IMODE(os.stat(parent).st_mode)) & _OTHERS_WRITE:
            os.chmod(path, mode)
