"""The user's own OpenSSH client, with one connection shared by all of trainctl's commands."""

from __future__ import annotations

import hashlib
import os
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from trainctl import TrainctlError

_LONGEST_FOLDER = 60  # a socket's path has 104 bytes on macOS, and ssh adds 17 to ours


def ssh_command(destination: str, arguments: Sequence[str]) -> list[str]:
    """`ssh` and its flags. What the user's configuration says of sharing and timeouts stands."""
    command = ["ssh", *arguments]
    try:
        asked = subprocess.run(
            [*command, "-G", "--", destination], stdin=subprocess.DEVNULL, capture_output=True
        )
    except FileNotFoundError:
        raise TrainctlError("the option `ssh` needs OpenSSH's client; install `ssh`") from None
    if asked.returncode:
        reason = asked.stderr.decode(errors="replace").strip()
        raise TrainctlError(f"ssh refused its configuration for {destination}: {reason}")
    configured = dict(line.partition(" ")[::2] for line in os.fsdecode(asked.stdout).splitlines())

    settings = ["RemoteCommand=none", "ClearAllForwardings=yes", "EscapeChar=none"]
    if configured.get("serveraliveinterval", "0") == "0":
        settings.append("ServerAliveInterval=15")
    if configured.get("connecttimeout", "none") == "none":
        settings.append("ConnectTimeout=30")
    if configured.get("controlpath", "none") == "none" and (folder := _socket_folder()):
        socket = folder / hashlib.sha256(asked.stdout).hexdigest()[:16]
        settings += ["ControlMaster=auto", f'ControlPath="{socket}"']
        if configured.get("controlpersist", "no") == "no":
            settings.append("ControlPersist=10m")
    return [*command, *(f"-o{setting}" for setting in settings)]


def _socket_folder() -> Path | None:
    """A short folder that no other user can enter; None where there is none to be had."""
    for parent in (os.environ.get("XDG_RUNTIME_DIR"), "/tmp"):
        folder = Path(parent or "", f"trainctl-ssh-{os.getuid()}")
        if not folder.is_absolute() or len(bytes(folder)) > _LONGEST_FOLDER:
            continue
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
        except OSError:
            continue
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77:
            return folder
    return None
