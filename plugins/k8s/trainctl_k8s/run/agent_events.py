"""The agents' events, at the end of a pod's log, and lines in their form."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable

from trainctl import Event, login_name, parse_events
from trainctl_k8s.client.api import Api
from trainctl_k8s.client.kinds import POD
from trainctl_k8s.run.address import Address
from trainctl_k8s.run.pod_state import Pod

CANCEL = "cancel"
"""The type of a client's event in a run's history, whose `by` says who cancelled the run."""

_NUMBER = re.compile(rb"^\d+ ", re.MULTILINE)


def last_events(api: Api, pod: Pod, lines: int) -> list[Event]:
    batches = api.lines("get", POD, f"{pod.name}/log", container=pod.container, tailLines=lines)
    return parse_events(_NUMBER.sub(b"", b"\n".join(line for lines in batches for line in lines)))


def canceller(events: Iterable[Event]) -> str | None:
    names = (event.get("by") for event in events if event["type"] == CANCEL)
    return next((name for name in names if isinstance(name, str)), None)


def cancel_note(address: Address, now: float) -> tuple[str, str]:
    """The path and text of the file in a run's history that says that this user cancelled it."""
    path = f"{address.artifacts}/history/node0-{int(now * 1000)}-{CANCEL}.events"
    return path, event_line(CANCEL, now, by=login_name()).decode()


def stamp(now: float) -> bytes:
    whole = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now))
    return f"{whole}.{int(now % 1 * 1000):03d}Z".encode()


def event_line(kind: str, now: float, **fields: object) -> bytes:
    """An event of the client's own, as node 0 would have written it."""
    event = {"v": 1, "type": kind, "time": now, "node": 0, "attempt": 0, "requeues": 0, **fields}
    return b"%s [event] %s\n" % (stamp(now), json.dumps(event).encode())
