"""The slow parts of planning, which many runs can share: the site, the code and the agent."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs

from trainctl.config.layers import Settled
from trainctl.home import state_home
from trainctl.model.job import Job
from trainctl.model.plan import Site
from trainctl.planning.code import snapshot_code
from trainctl.planning.resolve.place import Place
from trainctl.planning.zipapp import agent_blob
from trainctl.snapshot import Blob, Snapshot

T = TypeVar("T")


class Staging:
    """The discovered site and the stored files, for the runs that are planned together.

    Each is made when a run first needs it, and again only for a run that would get another.
    """

    def __init__(
        self, *, offline: bool = False, snapshot: Snapshot | None = None, nodes: int | None = None
    ) -> None:
        """`snapshot` stands for the working tree, and `nodes` are those that a hold already has."""
        self.offline = offline
        self._snapshot = snapshot
        self._nodes = nodes
        self._sites: list[tuple[object, Site]] = []
        self._snapshots: list[tuple[object, tuple[Snapshot | None, list[str]]]] = []
        self._answers: list[tuple[object, Any]] = []

    def site(self, job: Job, place: Place) -> Site:
        job = attrs.evolve(job, nodes=self._nodes or job.nodes)
        # What the program is given says nothing of where it runs.
        demands = attrs.evolve(job, run="true", roles={}, env={}, labels={}, name="job")
        return _once(
            self._sites,
            (place.scheduler.name, place.machine, place.options, demands),
            lambda: place.scheduler.site(job, place.machine, place.options, offline=self.offline),
        )

    def code(
        self, settled: Settled, unsent: Sequence[str | None]
    ) -> tuple[Snapshot | None, list[str]]:
        """The snapshot and warnings. `unsent` paths are left out, and so are secrets' files."""
        if self._snapshot:
            return self._snapshot, []
        job, node = settled.job, settled.keys["code"]
        unsent = [*unsent, *(secret.file for secret in job.secrets)]
        # Runs that differ only in output folders which are not here get one snapshot.
        # Each is looked for once, since the first snapshot may itself make the state folder.
        here = [p for p in unsent if p and self.once(p, functools.partial(os.path.lexists, p))]
        return _once(
            self._snapshots,
            (job.code, node.folder, job.persist, job.secrets, here),
            lambda: snapshot_code(job, node, state_home(), unsent, offline=self.offline),
        )

    def once(self, question: object, ask: Callable[[], T]) -> T:
        """Any other answer that is slow to get, and holds for all the runs."""
        answer: T = _once(self._answers, question, ask)
        return answer

    @functools.cached_property
    def agent(self) -> Blob:
        return agent_blob(state_home())


def _once(made: list[tuple[object, T]], inputs: object, make: Callable[[], T]) -> T:
    """A list serves as the cache, since jobs and options cannot be hashed."""
    for earlier, value in made:
        if earlier == inputs:
            return value
    value = make()
    made.append((inputs, value))
    return value
