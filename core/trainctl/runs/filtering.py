"""Choosing among runs, by what they are and how they stand."""

from __future__ import annotations

import contextlib
import datetime
import fnmatch
import time
from collections.abc import Mapping, Sequence
from typing import get_args

import attrs

from trainctl.errors import UsageError, unknown
from trainctl.home import login_name
from trainctl.model.fields import parse_duration
from trainctl.model.status import RunInfo, State

STATES: tuple[str, ...] = get_args(State)


@attrs.frozen(kw_only=True)
class RunFilter:
    """Conditions, all of which a run must meet. With none it is false, and admits every run."""

    labels: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    name: str | None = None
    """It may have `*` and `?`."""
    states: tuple[str, ...] = ()
    """Any one of them."""
    mine: bool = False
    since: float | None = None
    """The earliest time of submission."""

    @staticmethod
    def of(
        labels: Mapping[str, object] | None = None,
        name: str | None = None,
        state: str | Sequence[str] | None = None,
        mine: bool = False,
        since: str | float | None = None,
    ) -> RunFilter:
        """From what a user wrote. A number for `since` is seconds before now."""
        if name == "":  # an unset shell variable, which must not select runs to cancel
            raise UsageError("the name to select by is empty; `trainctl ls` lists the runs")
        given = [state] if isinstance(state, str) else state or ()
        states = tuple(word for each in given for word in each.split(","))
        for word in states:
            if word not in STATES:
                raise UsageError(unknown("state", word, STATES))
        return RunFilter(
            labels={key: str(value) for key, value in (labels or {}).items()},
            name=name,
            states=states,
            mine=mine,
            since=None if since is None else _moment(since),
        )

    def __bool__(self) -> bool:
        return self != RunFilter()

    def admits(self, info: RunInfo, *, recorded: bool = False) -> bool:
        """By all but its state, which takes a look at the cluster."""
        return (
            self.labels.items() <= (info.labels or {}).items()
            and (self.name is None or fnmatch.fnmatchcase(info.name, self.name.replace("[", "[[]")))
            and (not self.mine or is_mine(info, recorded=recorded))
            and (self.since is None or info.created >= self.since)
        )

    def admits_state(self, state: str) -> bool:
        return not self.states or state in self.states


def is_mine(info: RunInfo, *, recorded: bool = False) -> bool:
    """An old run names no owner, and is this user's if this machine has its record."""
    return info.owner == login_name() if info.owner else recorded


def _moment(since: str | float | datetime.datetime) -> float:
    if isinstance(since, datetime.datetime):
        return since.timestamp()
    if not isinstance(since, str):
        return time.time() - since
    with contextlib.suppress(ValueError):
        return time.time() - parse_duration(since)
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.datetime.fromisoformat(since).timestamp()
    raise UsageError(
        f"cannot select runs since {since!r}; write an age such as 12h or 7d, "
        "or a date such as 2026-03-01"
    )
