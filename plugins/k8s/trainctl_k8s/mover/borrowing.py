"""Movers that stay for a moment after use, so that a command about many runs starts only one."""

from __future__ import annotations

import atexit
import contextlib
import json
import threading
from collections.abc import Iterator
from typing import Any

from trainctl_k8s.client.api import Api
from trainctl_k8s.client.kinds import Json
from trainctl_k8s.mover.session import Mover

_IDLE_SECONDS = 5

_Key = tuple[Api, str]
_idle: dict[_Key, tuple[contextlib.ExitStack, Mover, threading.Timer]] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def borrowed_mover(api: Api, template: Json, patience: float, **how: Any) -> Iterator[Mover]:
    """An idle mover with the same pod spec, or else a new one. The arguments are `Mover`'s."""
    key = (api, json.dumps(template["spec"], sort_keys=True))
    with _lock:
        idle = _idle.pop(key, None)
    with contextlib.ExitStack() as stack:
        if idle:
            life, mover, timer = idle
            timer.cancel()
            stack.enter_context(life)
        else:
            mover = stack.enter_context(Mover(api, template, patience, **how))
        yield mover
        timer = threading.Timer(_IDLE_SECONDS, _end, [key])
        timer.daemon = True
        with _lock:
            if key not in _idle:
                _idle[key] = stack.pop_all(), mover, timer
                timer.start()


def _end(key: _Key) -> None:
    with _lock:  # Held meanwhile, so that the process does not exit half way.
        if idle := _idle.pop(key, None):
            idle[0].close()


@atexit.register
def _end_all() -> None:
    with _lock:
        while _idle:
            _idle.popitem()[1][0].close()
