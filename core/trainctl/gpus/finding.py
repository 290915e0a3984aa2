"""Finding this machine's GPUs, from a variable or from the vendor's program."""

from __future__ import annotations

import shutil


def listed_ids(text: str) -> list[str]:
    """The ids in a variable. -1, and Slurm's NoDevFiles, mean none."""
    names = map(str.strip, text.split(","))
    return [name for name in names if name and name[0] != "-" and name != "NoDevFiles"]


def output_of(*command: str) -> str:
    """What a program prints; nothing if it is missing, fails or hangs."""
    if not shutil.which(command[0]):
        return ""
    import subprocess

    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
