"""Finding runs: among this machine's records, and on a cluster."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from trainctl.errors import TrainctlError, UsageError, nearest
from trainctl.model.status import RunInfo
from trainctl.runs.filtering import RunFilter
from trainctl.runs.records import Record, RecordError, Records, checked, id_of
from trainctl.runs.survey import Sighting, survey
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Scheduler

if TYPE_CHECKING:
    from trainctl.model.machine import Options
    from trainctl.registry import Registry

Warn = Callable[[str], None]


@attrs.frozen(kw_only=True)
class Place:
    """Where to look beyond the records."""

    backend: str | None = None
    target: str | None = None
    options: Mapping[str, Any] | None = None

    def __bool__(self) -> bool:
        return bool(self.backend or self.target or self.options)

    def holds(self, info: RunInfo) -> bool:
        return self.backend in (None, info.backend) and self.target in (None, info.target)


class Catalog:
    """The runs that a command can name: those on record, and those at a `Place`."""

    def __init__(
        self, place: Place | None = None, *, warn: Warn, registry: Registry | None = None
    ) -> None:
        self.records = Records()
        self.warn = warn
        self.place = place or Place()
        self._given_registry = registry
        self._asked_storage = False

    @functools.cached_property
    def registry(self) -> Registry:
        """Made when first needed: runs that are over are listed without loading any plugin."""
        from trainctl.registry import Registry

        return self._given_registry or Registry()

    def scheduler(self, name: str) -> Scheduler:
        return self.registry.scheduler(name)

    def track(self, record: Record) -> Tracker:
        return Tracker(record, self.scheduler, self.records)

    def recorded(self) -> Iterator[Tracker]:
        """Newest first, each read when it is reached. One that cannot be read only warns."""
        for name in self.records.names():
            try:
                record = self.records.load(name)
            except RecordError as error:
                self.warn(str(error))
            else:
                yield self.track(record)

    def newest_first(self, *, stored: bool = False) -> Iterator[Tracker]:
        """The records of the place, and the runs there of which this machine has none.

        With `stored`, also those that only its lasting storage knows.
        """
        found = self._found()
        if stored:
            both = {**self._found(stored=""), **found}
            found = dict(sorted(both.items(), key=lambda pair: -pair[1].info.created))
        recorded = (
            run for run in self.recorded() if self.place.holds(run.info) or run.info.id in found
        )
        known = set(map(id_of, self.records.names())) if found else set()
        others = [run for run in found.values() if run.info.id not in known]
        return heapq.merge(recorded, others, key=lambda run: -run.info.created)

    def matching(self, wanted: RunFilter, *, stored: bool = False) -> Iterator[Tracker]:
        """Those of `newest_first` that are wanted, whatever their states."""
        for run in self.newest_first(stored=stored):
            if wanted.admits(run.info, recorded=run.records is not None):
                yield run

    def select(
        self, wanted: RunFilter, limit: int | None = None, *, stored: bool = False
    ) -> Iterator[Sighting]:
        """The newest that are wanted, and how each stands."""
        runs = self.matching(wanted, stored=stored)
        seen = survey(runs if wanted.states else itertools.islice(runs, limit), self.warn)
        return itertools.islice((each for each in seen if wanted.admits_state(each.state)), limit)

    def resolved_place(self) -> tuple[Scheduler, Options]:
        from trainctl.planning import resolve_place

        place = self.place
        return resolve_place(place.backend, place.target, place.options or {}, self.registry)

    def find(self, prefix: str | None, *, hold: bool = False) -> Tracker:
        """By id, unique prefix or name; with None the newest, and one's own before the cluster's.

        With `hold`, a name is taken for a hold's.
        """
        if prefix is None:
            return self._newest()
        if not prefix:  # an unset shell variable, which must not select a run to cancel
            raise UsageError("the run id is empty; `trainctl ls` lists the runs")
        names = {id_of(name): name for name in self.records.names()}
        found = {} if prefix in names else self._found()
        if not any(each.startswith(prefix) for each in (*names, *found)):
            if named := self._named(prefix, hold):
                return named
            found |= self._found(stored=prefix)
        run_id = _unique(prefix, list(dict.fromkeys([*names, *found])), bool(self.place))
        return self.track(self.records.load(names[run_id])) if run_id in names else found[run_id]

    def find_each(self, prefixes: Sequence[str]) -> list[Tracker]:
        """In their order, and each run once."""
        return list({run.info.id: run for run in map(self.find, prefixes)}.values())

    def refuse_if_in_use(self, output_dir: str, *, but: str | None = None) -> None:
        """Two jobs that write checkpoints to one folder would spoil each other's."""
        recorded = {run.info.id: run for run in self.recorded()}
        # Where a colleague's run was found in storage, so is one that has resumed it.
        stored = self._found(stored="") if self._asked_storage else {}
        for run in {**stored, **self._found(), **recorded}.values():
            if run.info.output_dir != output_dir or run.info.id == but:
                continue
            try:
                status = run.look()
            except TrainctlError as error:
                raise type(error)(
                    f"cannot tell whether run {run.info.id} still uses {output_dir}: {error}"
                ) from error
            if not status.done:
                raise UsageError(
                    f"run {status.id} is still {status.state}, and uses {output_dir}. "
                    f"Wait for it to end, or stop it with `trainctl cancel {status.id}`."
                )

    def _named(self, name: str, hold: bool) -> Tracker | None:
        """The only run of that name, or else the only live one. The user's own come first."""
        named = [run for run in self.newest_first() if run.info.name == name]
        named = [run for run in named if run.info.is_hold == hold] or named
        named = [run for run in named if run.is_mine] or named
        if len(named) < 2:
            return next(iter(named), None)
        live = [run for run in named if not run.look().done]
        if len(live) == 1:
            return live[0]
        ids = ", ".join(run.info.id for run in (live or named)[:5])
        count = f"{len(live)} live" if live else str(len(named))
        raise UsageError(f"{count} runs are named {name!r}; give an id. Newest first: {ids}")

    def _newest(self) -> Tracker:
        for name in self.records.names():
            # An unreadable record is an error here, or `cancel` would take an older run.
            record = self.records.load(name)
            if self.place.holds(record.info):
                return self.track(record)
        for run in sorted(self._found().values(), key=lambda run: not run.is_mine):
            return run
        raise UsageError("there are no runs yet; start one with `trainctl run`")

    def _found(self, *, stored: str | None = None) -> dict[str, Tracker]:
        """The place's runs; with `stored`, those in its storage whose ids start so."""
        if not self.place:
            return {}
        scheduler, options = self.resolved_place()
        if stored is None:
            found = scheduler.find(options)
        else:
            found, self._asked_storage = scheduler.find_stored(options, stored), True
        whole = (pair for pair in found if self._is_whole(pair[0]))
        pairs = sorted(whole, key=lambda pair: -pair[0].created)
        return {
            info.id: Tracker(Record(info=info, ref=ref), self.scheduler, None)
            for info, ref in pairs
        }

    def _is_whole(self, info: RunInfo) -> bool:
        try:
            checked(info)
        except (ValueError, TypeError, AttributeError):
            self.warn(f"the cluster's description of run {info.id} is damaged")
            return False
        return True


def _unique(prefix: str, ids: list[str], searched_cluster: bool) -> str:
    matches = [prefix] if prefix in ids else [each for each in ids if each.startswith(prefix)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        shown = ", ".join(matches[:5]) + (", ..." if len(matches) > 5 else "")
        raise UsageError(f"{prefix!r} matches {len(matches)} runs ({shown}); give more of the id")
    if match := nearest(prefix, ids[:200]):
        raise UsageError(f"unknown run {prefix!r}; did you mean {match!r}?")
    elsewhere = "" if searched_cluster else " For one started elsewhere, add --target or --backend."
    raise UsageError(f"unknown run {prefix!r}; `trainctl ls` lists the runs.{elsewhere}")
