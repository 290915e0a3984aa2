"""Holding nodes, and planning runs for them."""

from __future__ import annotations

import time
from collections.abc import Iterator

import attrs

from trainctl.actions.comparing import Difference, differences, listed, under
from trainctl.actions.files import Description
from trainctl.actions.starting import refuse_masks, resolve_written, written_of
from trainctl.agent.protocol.layout import new_run_id
from trainctl.agent.protocol.requests import Request
from trainctl.errors import TrainctlError, UnreachableError, UsageError
from trainctl.model.fields import Duration
from trainctl.model.items import Step
from trainctl.model.job import StepWatch
from trainctl.model.plan import Plan
from trainctl.planning import read_secrets
from trainctl.planning.hooks.review import review
from trainctl.planning.planner import name_run
from trainctl.planning.resolve.job import Resolved
from trainctl.planning.resolve.written import Written
from trainctl.planning.staging import Staging
from trainctl.runs.catalog import Catalog
from trainctl.runs.follow import Update
from trainctl.runs.guests import GuestScheduler
from trainctl.runs.launch import launch, secrets_of
from trainctl.runs.records import Record, id_of
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress
from trainctl.snapshot import Snapshot

_OF_THE_NODES = ("image", "options", "mounts", "plugins", "backend", "target")
_UP_TO_SETUP = ("setup_network", "sync_code", "install_dependencies")
_ENTRY_PATIENCE = 60.0
_READY = Step(name="core.held", run="true", parallel=True, ends_run=True, origin="core")


def as_guest(resolved: Resolved) -> Resolved:
    """Held nodes cannot be replaced, so nothing is kept for that."""
    warm_start = resolved.job.warm_start is not False
    return resolved.with_keys(spares=0, min_nodes=None, requeues=0, warm_start=warm_start)


def submit_hold(
    written: Written, catalog: Catalog, progress: Progress, duration: float, idle: float
) -> Tracker:
    """It takes no code, step or secret of the user's along: each run brings its own."""
    if duration <= 0 or idle <= 0:
        raise UsageError("a hold's time, and its idle time, must be more than zero")
    resolved = as_guest(resolve_written(written, catalog))
    job = resolved.job
    if duration > (job.time_limit or duration):
        resolved.refuse_if_locked("--for", "time_limit")
    read_secrets(job)  # before the queue, and not after it
    grace = min(job.stop.grace, duration / 10)  # A run's last save must fit in too.
    resolved = resolved.with_keys(
        time_limit=Duration(duration - grace),
        stop=attrs.evolve(job.stop, grace=Duration(grace)),
        restarts=0,
        hang_timeout=None,
        progress=StepWatch(),
    )
    plan = name_run(resolved, Staging())
    review(plan, catalog.registry)  # with its steps, which would else be refused after the queue
    plan = attrs.evolve(
        plan,
        job=attrs.evolve(plan.job, secrets=tuple(each for each in job.secrets if each.secret)),
        code=plan.code and attrs.evolve(plan.code, packs=(), files=0, size=0),
        steps={},
        services=(),
        checks=(),
        pair_test=None,
        hold=plan.run_id,
        idle=idle,
        submitted={**plan._submitted, "command": ["hold"]},
    )
    return launch(plan, catalog, progress, exclusive=False)


def await_nodes(hold: Tracker) -> Iterator[Update]:
    """Follow it until its nodes run, or it has ended."""
    for update in hold.progress():
        yield update
        if update.status and update.status.state != "pending":
            return


def prepare(hold: Tracker, written: Written, catalog: Catalog, progress: Progress) -> Tracker:
    """Start the recipe's steps up to `setup`, as a run of which no record is kept."""
    host = Host(hold, catalog, is_new=True)
    resolved = resolve_written(written, catalog).with_keys(notify=None)
    plan = host.plan(resolved, hold.info.output_dir)
    review(plan, catalog.registry)
    steps = {phase: plan.steps.get(phase, ()) for phase in _UP_TO_SETUP}
    plan = attrs.evolve(plan, steps={**steps, _UP_TO_SETUP[-1]: (*steps[_UP_TO_SETUP[-1]], _READY)})
    ref = host.scheduler.submit(plan, host.scheduler.render(plan), secrets_of(plan), progress)
    run = Tracker(Record(info=plan.info, ref=ref), catalog.scheduler, None)
    run.scheduler = host.scheduler
    return run


class Host:
    """A hold that is about to be given a run. It connects while the run is being planned."""

    def __init__(self, hold: Tracker, catalog: Catalog, *, is_new: bool = False) -> None:
        self._hold, self._catalog, self._is_new = hold, catalog, is_new
        self._id = hold.info.id
        if not hold.info.is_hold:
            raise UsageError(f"{self._id} is a run, and no hold; `trainctl hold` makes one")
        if not hold.record.description:
            raise UsageError(f"hold {self._id} was made on another machine; use it from there")
        self._described: Description = hold.record.description
        if hold.record.result:
            raise self._unusable()
        self.written = written_of(hold, self._described)._replace(args=())
        self.scheduler = GuestScheduler(hold.scheduler, self._id, hold.record.ref)
        self.scheduler.channel()

    def plan(
        self,
        resolved: Resolved,
        output_dir: str | None,
        *,
        debug: bool = False,
        snapshot: Snapshot | None = None,
    ) -> Plan:
        nodes = self._hold.info.nodes
        if resolved.job.nodes > nodes:
            raise self._unfit([Difference("nodes", nodes, resolved.job.nodes)])
        staging = Staging(snapshot=snapshot, nodes=nodes)
        plan = name_run(as_guest(resolved), staging, output_dir, debug=debug, get_id=self._offer)
        require_same_agent(f"hold {self._id}", self._described, plan)
        refuse_masks(self._hold, self._described, plan)
        found = differences(self._described, plan.description)
        unfit = [each for each in found if under(each.key, _OF_THE_NODES)]
        held = self._described["recipe"]["secrets"]
        unfit += [
            Difference(f"secrets.{secret['name']}", None, f"the Secret {secret['secret']}")
            for secret in plan.description["recipe"]["secrets"]
            if secret["secret"] and secret not in held
        ]
        if unfit:
            raise self._unfit(unfit)
        return attrs.evolve(plan, hold=self._id)

    def _offer(self) -> str:
        """The id under which the hold has started workers ahead."""
        deadline = time.monotonic() + _ENTRY_PATIENCE * self._is_new
        while True:
            try:
                reply = self.scheduler.channel().ask(Request("offer"))
            except TrainctlError as error:
                if self._hold.status().state != "running":
                    raise self._unusable() from None
                if not isinstance(error, UnreachableError) or time.monotonic() > deadline:
                    raise
            else:
                if reply.state != "preparing" or not self._is_new:
                    break
                deadline = time.monotonic() + _ENTRY_PATIENCE
            time.sleep(0.1)
        if reply.refusal:
            raise UsageError(f"hold {self._id} cannot take the run: {reply.refusal}")
        # A client that was killed may have left a record with it.
        is_taken = reply.run in map(id_of, self._catalog.records.names())
        return new_run_id() if is_taken else reply.run

    def _unusable(self) -> UsageError:
        status = self._hold.status()
        if not status.done:
            return UsageError(f"hold {self._id} has no nodes yet: {status.reason or status.state}")
        ending = {"succeeded": "its time was up, or it was idle", "cancelled": "it was cancelled"}
        why = status.failure.message if status.failure else ending.get(status.state)
        return UsageError(
            f"hold {self._id} has given its nodes back: {why}. `trainctl hold` makes another."
        )

    def _unfit(self, found: list[Difference]) -> UsageError:
        return UsageError(
            f"this run needs other nodes than hold {self._id} has:"
            + listed(found)
            + "\nRun it without --in, or make another hold."
        )


def require_same_agent(name: str, described: Description, plan: Plan) -> None:
    """A Plan is read only by the agent that it was made with."""
    if described.get("agent") != plan.agent.digest:
        raise UsageError(
            f"{name} was started by another version of trainctl, or under another Python. "
            "Use that one, or cancel it and start anew."
        )
