"""The start of `warm_start` in a process: it records its imports, and a successor also waits."""

from __future__ import annotations

import os
import stat

from . import channel
from .libraries import Libraries
from .recording import Recorder
from .successor import Successor
from .surroundings import Surroundings


def start(role: str, launched_with: dict[str, str]) -> None:
    """Returns when the program is to run."""
    name, number = role.split()
    descriptor = int(number)
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            raise OSError
    except OSError:  # A wrapper has closed it. The agent hears no HELLO, and says so.
        return
    os.set_inheritable(descriptor, False)
    channel.send(descriptor, channel.HELLO, os.getpid())
    surroundings, libraries = Surroundings(), Libraries()
    Recorder(descriptor, surroundings, libraries)
    if name == channel.SUCCESSOR:
        Successor(descriptor, surroundings, libraries, launched_with).wait()
