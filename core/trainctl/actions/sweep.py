"""The Python API for many runs: `sweep`, its handle, and `cancel_on_exit`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

from trainctl.actions.run import Run, unshown, warn
from trainctl.actions.sweeping import plan_sweep, submit_sweep
from trainctl.agent.protocol.layout import new_run_id
from trainctl.config.recipe import Recipe
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.status import Status
from trainctl.planning.resolve.written import Written
from trainctl.planning.sweeps import Values
from trainctl.registry import Registry
from trainctl.runs.catalog import Catalog
from trainctl.runs.launch import Client
from trainctl.runs.leaving import cancel_all, cancelling_on_exit
from trainctl.runs.tracker import Tracker
from trainctl.runs.waiting import rounds


class Sweep:
    """The runs that `sweep` has started, in the order of their values."""

    id: str
    runs: tuple[Run, ...]

    def __init__(self, sweep_id: str, trackers: Sequence[Tracker], catalog: Catalog) -> None:
        self.id = sweep_id
        self.runs = tuple(Run(tracker, catalog) for tracker in trackers)
        self._trackers = trackers

    def __repr__(self) -> str:
        return f"<Sweep {self.id} of {len(self.runs)} runs>"

    def wait(self, timeout: float | None = None) -> list[Status]:
        """Each run's result, be it a failure. Raises TimeoutError after `timeout` seconds."""
        began = time.monotonic()
        for seen in rounds(self._trackers, warn):
            ended = [status for status in seen.values() if status.done]
            if len(ended) == len(self.runs):
                return [seen[run.id] for run in self.runs]
            if timeout is not None and time.monotonic() - began >= timeout:
                break
        raise TimeoutError(f"sweep {self.id} has not ended after {timeout:g}s")

    def cancel(self, *, force: bool = False) -> None:
        """Ask every run to stop, and return at once."""
        if left := cancel_all(self._trackers, warn, force=force):
            raise TrainctlError(f"could not cancel {', '.join(left)}; try again")


def sweep(
    recipe: Recipe,
    values: Values,
    *,
    max_parallel: int | None = None,
    after: Run | None = None,
    backend: str | None = None,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    set: Mapping[str, Any] | None = None,
    args: Sequence[Any] = (),
    cancel_on_exit: bool = False,
    registry: Registry | None = None,
) -> Sweep:
    """Submit a run for each combination of `values`, with `{NAME}` in `args`, `set` or `options`.

    Where the scheduler cannot hold runs back, it returns only once the last has had its turn.
    With `cancel_on_exit`, an error or a signal before then cancels those that exist.
    """
    if not isinstance(recipe, Recipe) or not isinstance(values, Mapping):
        raise UsageError("sweep takes a Recipe, and a map such as {'lr': [0.1, 0.01]}")
    if after and not isinstance(after, Run):
        raise UsageError("`after` takes a Run, from `submit` or `find_run(ID)`")
    catalog, client, sweep_id = Catalog(warn=warn, registry=registry), Client(), new_run_id()
    written = Written(recipe, backend, target, options or {}, set or {}, args)
    earlier = after._tracker if after else None
    plans = plan_sweep(written, values, sweep_id, catalog, max_parallel=max_parallel, after=earlier)
    with cancelling_on_exit(client.runs, warn) if cancel_on_exit else contextlib.nullcontext():
        submit_sweep(plans, sweep_id, catalog, unshown, client)
        started = Sweep(sweep_id, tuple(client.runs), catalog)
        client.runs.clear()
    return started


def cancel_on_exit(*started: Run | Sweep) -> contextlib.AbstractContextManager[None]:
    """A block after which none of them goes on, even if TERM, HUP or Ctrl-C ends it."""
    if not all(isinstance(each, Run | Sweep) for each in started):
        raise UsageError("cancel_on_exit takes runs and sweeps, as in `cancel_on_exit(*runs)`")
    runs = [run for each in started for run in (each.runs if isinstance(each, Sweep) else [each])]
    return cancelling_on_exit([run._tracker for run in runs], warn)
