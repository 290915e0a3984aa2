"""Joining the standard streams to a debugger that waits in a worker."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import time

from ..workers.hook.debugging import ANSWERS, COMMANDS, DEBUGGING, WAITS

_QUIET = 0.5
_PROMPT = b"(Pdb) "


def attach(scratch: str, pid: str) -> int:
    """Until the program goes on or ends, or the user leaves, which it takes no notice of."""
    stem = os.path.join(scratch, DEBUGGING, pid)
    try:
        commands = os.open(stem + COMMANDS, os.O_WRONLY | os.O_NONBLOCK)
        answers = os.open(stem + ANSWERS, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        print("trainctl: that rank no longer waits", file=sys.stderr)
        return 1
    os.set_blocking(commands, True)
    if not select.select([answers], [], [], _QUIET)[0]:  # An earlier client has had the prompt.
        os.write(1, _PROMPT)
    sources, active = [0, answers], time.monotonic()
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        while answers in sources:
            for source in select.select(sources, [], [], 0.1)[0]:
                active = time.monotonic()
                if not (data := os.read(source, 1 << 16)):
                    sources.remove(source)
                os.write(commands if source == 0 else 1, data)
            is_wanted = 0 in sources and os.path.exists(stem + WAITS)
            if not is_wanted and time.monotonic() > active + 2 * _QUIET:
                break
    os.write(1, b"\n")
    return 0
