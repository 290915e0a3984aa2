"""From the mappings that schedulers hand over to the agent's typed events."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from trainctl.agent.protocol import failures
from trainctl.agent.protocol.events import Event
from trainctl.model.status import Failure, from_json

Body = TypeVar("Body")

_LAST_MOMENT = 1e11


def typed_events(raw: Iterable[object]) -> list[Event]:
    """Oldest first. Any scheduler may have supplied them, so the malformed are left out."""
    events = (Event.from_json(each) for each in raw if isinstance(each, Mapping))
    whole = [event for event in events if event and is_moment(event.time)]
    return sorted(whole, key=lambda event: event.time)


def is_moment(seconds: float) -> bool:
    """Whether a calendar can show it."""
    return 0 <= seconds < _LAST_MOMENT


def of_kind(kind: type[Body], events: Iterable[Event]) -> Iterator[tuple[Event, Body]]:
    return ((event, event.body) for event in events if isinstance(event.body, kind))


def public_failure(failure: failures.Failure) -> Failure:
    return from_json(Failure, failure._asdict())
