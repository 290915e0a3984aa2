"""The code that runs inside a worker's Python, before the program's first line.

The agent copies this package beside a `sitecustomize` on PYTHONPATH. It imports nothing of the
agent's, and as little else as it can: a module that it loads would hide the user's of that name.
"""

from __future__ import annotations

import os
import sys

from . import channel, debugging, sampling


def start(folder: str, hide: bool) -> None:
    """With `hide`, a rank takes `folder` off PYTHONPATH. Its launcher must leave it there."""
    launched_with = dict(os.environ)
    role = os.environ.pop(channel.VARIABLE, None)
    if role:
        from . import warming
    sampling.start(folder)
    debugging.start(folder)
    _leave_no_trace(folder, hide and "RANK" in os.environ)
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # The image's own.
    except ImportError:
        sys.modules["sitecustomize"] = this
    finally:
        if role:
            warming.start(role, launched_with)


def _leave_no_trace(folder: str, in_variables_too: bool) -> None:
    sys.path[:] = [path for path in sys.path if path != folder]
    for name in [name for name in sys.modules if name.partition(".")[0] == __name__]:
        del sys.modules[name]
    if in_variables_too:
        paths = os.environ.pop("PYTHONPATH", folder).split(os.pathsep)
        if others := [path for path in paths if path != folder]:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)
