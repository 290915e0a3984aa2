"""A run's own record beside its artifacts, for later allocations and for anyone who asks."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import time

from ..protocol.control import Past
from ..protocol.events import AttemptStart, Event, Restart, Updated
from ..protocol.failures import SUSPENDED, Failure
from ..protocol.layout import RunFolder
from ..protocol.plan import Plan
from ..protocol.verdicts import Verdict
from .shared_folders import make_shared_folder


class History:
    """The description of a run, and its attempts, restarts and verdicts.

    Shared storage may be a bucket, so each event is a file of its own, and nothing is appended.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._folder = RunFolder(plan.output_dir, plan.run_id)
        self._rehearsed = os.path.join(self._folder.history, "rehearsed")
        self._last_number = 0

    def of(self, plan: Plan) -> History:
        """The same history, which describes the run by another Plan."""
        other = History(plan)
        other._last_number = self._last_number
        return other

    def describe(self, ref: str | None, index: str | None) -> None:
        """Write `run.json`, with the JSON in the file `ref`, and copy it to the folder `index`."""
        description = dict(self._plan.description)
        if "info" in description and not description["info"]["created"]:  # `render --complete`
            description["info"] = {**description["info"], "created": time.time()}
        if ref:
            with contextlib.suppress(OSError, ValueError), open(ref, "rb") as file:
                description["ref"] = json.load(file)
        text = json.dumps(description, indent=1)
        copies = [os.path.join(index, f"{self._plan.run_id}.json")] if index else []
        if index:
            make_shared_folder(index)
        for path in (self._folder.description, *copies):
            _write(path, text.encode() + b"\n")

    def add(self, event: Event) -> None:
        self._last_number = max(self._last_number + 1, int(event.time * 1000))
        name = f"node{event.node}-{self._last_number}.events"
        _write(os.path.join(self._folder.history, name), event.line())

    def note_rehearsed(self) -> None:
        _write(self._rehearsed, b"")

    def past(self, requeues: int, suspended: str | None) -> Past:
        """What the earlier allocations left. The arguments are the agent's flags of those names."""
        events = _events_in(self._folder.history)
        starts = [(e, e.body) for e in events if isinstance(e.body, AttemptStart)]
        past = Past(
            attempt=requeues,
            requeues=requeues,
            failures=_failures(events),
            first_run_id=self._first_run_id(),
            rehearsed=os.path.exists(self._rehearsed),
        )
        if not starts:
            noted = _events_in(suspended) if suspended else []
            return _after_suspension(past, noted[-1]) if noted else past
        event, start = starts[-1]
        ran = None not in (start.hosts or ())  # Else it was still waiting for a node.
        return past._replace(
            attempt=max(requeues, event.attempt + ran),
            requeues=max(requeues, event.requeues + ran),
            coordinator_host=start.coordinator_host,
            blamed=_blamed(events),
            started=starts[0][1].started,
            excused=start.excused,
            suspensions=start.suspensions,
            counted=start.counted if suspended else None,
            plan=next((e.body.plan for e in events[::-1] if isinstance(e.body, Updated)), None),
            code=start.code,
        )

    def success(self) -> Verdict | None:
        """The run's verdict, if it has already succeeded."""
        bodies = (event.body for event in _events_in(self._folder.history))
        return next((b for b in bodies if isinstance(b, Verdict) and b.state == "succeeded"), None)

    def _first_run_id(self) -> str:
        """Each run keeps a copy, so it outlasts the removal of the first run's artifacts."""
        if known := _read(self._folder.first_run):
            return known
        first = _began_the_folder(self._plan.output_dir) or self._plan.run_id
        with contextlib.suppress(OSError):
            _write(self._folder.first_run, first.encode() + b"\n")
        return first


def _events_in(folder: str) -> list[Event]:
    events = []
    for path in glob.glob(os.path.join(glob.escape(folder), "*.events")):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            events.append(Event.from_line(file.read()))
    return sorted(filter(None, events), key=lambda event: (event.attempt, event.time))


def _blamed(events: list[Event]) -> tuple[str, ...]:
    bodies = [e.body for e in events if isinstance(e.body, (AttemptStart, Verdict))]
    return tuple(dict.fromkeys(host for body in bodies for host in body.blamed))


def _after_suspension(past: Past, last: Event) -> Past:
    """With no history, what came before `last` is unknown, and so none of it is charged."""
    return past._replace(
        attempt=past.attempt + last.attempt + 1,
        requeues=past.requeues + last.requeues + 1,
        suspensions=last.requeues + 1,
        failures=(SUSPENDED._replace(attempt=last.attempt),),
    )


def _began_the_folder(output_dir: str) -> str | None:
    began = {}
    with contextlib.suppress(OSError):
        for run_id in os.listdir(os.path.join(output_dir, "artifacts")):
            folder = RunFolder(output_dir, run_id)
            if known := _read(folder.first_run):
                return known
            with contextlib.suppress(OSError):  # Runs of the first release left no such file.
                began[run_id] = os.path.getmtime(os.path.join(folder.node(0), "plan.json"))
    return min(began, key=began.__getitem__, default=None)


def _failures(events: list[Event]) -> tuple[Failure, ...]:
    """One for each attempt: what was agreed, or else what a member said first."""
    guessed: dict[int, Failure] = {}
    agreed: dict[int, Failure] = {}
    for event in events:
        body = event.body
        if isinstance(body, Restart):
            agreed[event.attempt - 1] = body.failure
        elif isinstance(body, AttemptStart):
            guessed.update((failure.attempt or 0, failure) for failure in body.failures)
        elif isinstance(body, Verdict) and body.failure:
            (agreed if body.agreed else guessed).setdefault(event.attempt, body.failure)
    return tuple(failure.brief() for _, failure in sorted({**guessed, **agreed}.items()))


def _read(path: str) -> str:
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        return file.read().strip()
    return ""


def _write(path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)
