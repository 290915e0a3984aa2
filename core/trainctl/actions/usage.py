"""Adding up what runs have used, by owner, host or label."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

import attrs

from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.model.status import Failure, Status
from trainctl.report.spending import Spending, estimated, spending_of
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.filtering import RunFilter
from trainctl.runs.survey import UNKNOWN

if TYPE_CHECKING:
    from trainctl.registry import Registry

_LABEL = "label:"
_OF_THE_NODES = ("node_lost", "preempted", "time_limit")
"""A hold and the run in it both tell of these."""
_GAPS_NAMED = 5


@attrs.frozen(kw_only=True)
class Usage:
    """What the runs of one owner, host or label's value have used."""

    group: str | None
    """None for runs that lack the label, and where the owner or host is not known."""
    runs: int
    accelerator_hours: float
    node_hours: float
    goodput: float | None
    """Of the runs that printed steps, weighted by their node-hours."""
    failures: int
    """Attempts that failed, whether or not the run went on."""
    failed_runs: int
    blamed: int
    """How often a host was lost or found at fault, once for each run."""
    incomplete: int
    """Runs whose hours are estimated or left out. A warning says why."""


@attrs.frozen(kw_only=True)
class _Share:
    """The part of one run that falls to one group."""

    run: Spending
    seconds: float
    is_charged: bool
    """False for a run in a hold that is itself counted."""
    failures: int
    has_failed: bool
    blamed: int


def usage(
    by: str = "owner",
    *,
    labels: Mapping[str, object] | None = None,
    name: str | None = None,
    state: str | Sequence[str] | None = None,
    mine: bool = False,
    since: str | float | None = None,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
) -> list[Usage]:
    """A row for each `owner`, `host` or value of `label:KEY`, from the runs that are selected.

    With a backend or target, those are all that its cluster and lasting storage know.
    """
    place = Place(backend=backend, target=target, options=options)
    catalog = Catalog(place, warn=logging.getLogger("trainctl").warning, registry=registry)
    return add_up(catalog, RunFilter.of(labels, name, state, mine, since), by)


def add_up(catalog: Catalog, wanted: RunFilter, by: str) -> list[Usage]:
    """The heaviest users come first; of hosts, those that fail most."""
    if by not in ("owner", "host") and not (by.startswith(_LABEL) and by != _LABEL):
        raise UsageError(f"cannot add up by {by!r}; give owner, host or label:KEY")
    runs = list(_spendings(catalog, wanted))
    holds = {run.status.id for run in runs if run.status.is_hold}
    _warn_of_gaps(catalog, runs)
    groups: defaultdict[str | None, list[_Share]] = defaultdict(list)
    for run in runs:
        for group, share in _shares(run, by, holds):
            groups[group].append(share)
    rows = [_sum(group, shares) for group, shares in groups.items()]
    rows.sort(key=lambda row: (-row.accelerator_hours, -row.node_hours, row.group or ""))
    if by == "host":
        rows.sort(key=lambda row: (row.group is None, -row.blamed, -row.failures))
    return rows


def _spendings(catalog: Catalog, wanted: RunFilter) -> Iterator[Spending]:
    """A cluster that is out of reach is waited for only once."""
    silent: dict[tuple[str, str | None], str] = {}
    for run, status, state, is_partial in catalog.select(wanted, stored=True):
        place = (status.scheduler, status.target)
        problem = status.reason if state == UNKNOWN else silent.get(place)
        if problem is None:
            try:
                spending = spending_of(run, run.look() if is_partial else status)
                yield _with_accelerators_noted(spending)
                continue
            except TrainctlError as error:
                problem = str(error)
                if isinstance(error, UnreachableError):
                    silent[place] = problem
        yield estimated(status, f"it cannot be read: {problem}")


def _with_accelerators_noted(run: Spending) -> Spending:
    if run.gap or not run.seconds or run.status.accelerators is not None:
        return run
    gap = "only its node-hours are counted, as an older trainctl did not note its accelerators"
    return attrs.evolve(run, gap=gap)


def _warn_of_gaps(catalog: Catalog, runs: Iterable[Spending]) -> None:
    gaps = [f"run {run.status.id}: {run.gap}" for run in runs if run.gap]
    for gap in gaps[:_GAPS_NAMED]:
        catalog.warn(gap)
    if gaps[_GAPS_NAMED:]:
        catalog.warn(f"{len(gaps) - _GAPS_NAMED} more runs are not fully known")


def _shares(run: Spending, by: str, holds: Set[str]) -> Iterator[tuple[str | None, _Share]]:
    status = run.status
    is_charged = status.is_hold or status.hold not in holds
    failures = [each for each in _failures(status) if is_charged or each.kind not in _OF_THE_NODES]
    blamed = (status.blamed or ()) if is_charged else ()
    whole = _Share(
        run=run,
        seconds=sum(run.seconds.values()),
        is_charged=is_charged,
        failures=len(failures),
        has_failed=status.state == "failed",
        blamed=len(blamed),
    )
    if by != "host":
        labels = status.labels or {}
        yield status.owner if by == "owner" else labels.get(by.removeprefix(_LABEL)), whole
        return
    hosts = dict.fromkeys([*run.seconds, *(each.host for each in failures), *blamed])
    for host in hosts or ([None] if run.gap else []):
        share = attrs.evolve(
            whole,
            seconds=run.seconds.get(host, 0),
            failures=sum(each.host == host for each in failures),
            has_failed=bool(status.failure and status.failure.host == host),
            blamed=int(host in blamed),
        )
        yield host, share


def _failures(status: Status) -> list[Failure]:
    return [*(status.failures or ()), *filter(None, [status.failure])]


def _sum(group: str | None, shares: Sequence[_Share]) -> Usage:
    hours = [(s.seconds / 3600, s.run.status.accelerators or 0) for s in shares if s.is_charged]
    rated = [(s.seconds, s.run.goodput) for s in shares if s.run.goodput is not None]
    weight = sum(seconds for seconds, _ in rated)
    return Usage(
        group=group,
        runs=len(shares),
        accelerator_hours=sum((length * count for length, count in hours), 0.0),
        node_hours=sum((length for length, _ in hours), 0.0),
        goodput=sum(seconds * goodput for seconds, goodput in rated) / weight if weight else None,
        failures=sum(share.failures for share in shares),
        failed_runs=sum(share.has_failed for share in shares),
        blamed=sum(share.blamed for share in shares),
        incomplete=sum(bool(share.run.gap) for share in shares),
    )
