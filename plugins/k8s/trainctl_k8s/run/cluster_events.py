"""Kubernetes' own Events about a job's objects."""

from __future__ import annotations

from collections.abc import Sequence

from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import EVENT, Json, dig, epoch


def events_of(api: Api, item: Json) -> list[Json]:
    """Oldest first."""
    return events_where(api, f"involvedObject.uid={item['metadata']['uid']}")


def events_where(api: Api, selector: str) -> list[Json]:
    try:
        events = api.items(EVENT, fieldSelector=selector)
    except ApiError:
        return []
    # An event's name ends in the time of its first occurrence, to the nanosecond.
    events.sort(key=lambda event: (last_seen(event), event["metadata"]["name"].split(".")[-1]))
    return events


def latest_warnings(events: Sequence[Json]) -> Sequence[Json]:
    """Those since the last sign of progress."""
    normal = [index for index, event in enumerate(events) if event.get("type") != "Warning"]
    return events[max(normal, default=-1) + 1 :]


def first_seen(event: Json) -> float:
    created = event["metadata"]["creationTimestamp"]
    return epoch(event.get("firstTimestamp") or event.get("eventTime") or created)


def last_seen(event: Json) -> float:
    stamp = dig(event, "series", "lastObservedTime") or event.get("lastTimestamp")
    return epoch(stamp) if stamp else first_seen(event)
