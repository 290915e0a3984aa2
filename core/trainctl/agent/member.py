"""A member's whole life: join, do its `Duty`, and hear the verdict."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import time
from typing import TYPE_CHECKING

from . import threads
from .arguments import RunArguments
from .control import wire
from .control.link import Link
from .control.participant import Ending, Participant
from .control.ports import candidate_ports
from .control.stops import Stops
from .control.transfers import Depot
from .duty import Duty, fault_of
from .files.blobs import Blobs
from .files.node_files import NodeFiles
from .files.packs import PackError
from .files.storage import STALL, Storage
from .logs.pump import Pump
from .logs.secrets import TOKEN
from .logs.spool import Spool
from .process.children import Processes
from .process.guardian import Guardian
from .protocol import failures
from .protocol.control import Barrier, Member, Phase, Stage
from .protocol.events import Event, Start
from .protocol.failures import FaultError
from .protocol.layout import RunFolder
from .protocol.plan import Plan
from .protocol.verdicts import Verdict

if TYPE_CHECKING:
    from .holds.tenant import Tenant
    from .notices import Notices

_FAREWELL = 60.0
_WITNESSES = 3
"""So many members store the verdict, as member 0 may be the one that was lost."""
_LONGEST_PATIENCE_WHEN_STOPPING = 30.0


class Life:
    """One member, from its agent's start to its exit."""

    def __init__(
        self,
        args: RunArguments,
        plan: Plan,
        plan_text: bytes,
        secrets: dict[str, str],
        spool: Spool,
        guardian: Guardian,
        tenant: Tenant | None,
        notices: Notices | None,
    ) -> None:
        self._args = args
        self._plan = plan
        self._plan_text = plan_text
        self._spool = spool
        self._member = Member(args.node, args.host, wire.nonce(), args.requeue)

        masker = spool.masker
        processes = tenant.processes if tenant else Processes(Pump(spool.write, masker), guardian)
        self._processes, pump = processes, processes.pump
        pump.masker, pump.sink, pump.show_bar = masker, spool.write, spool.show_bar
        self._stops = stops = Stops(plan, args.node, args.stop_file, processes.wake)
        self._storage = Storage(plan, processes, self._patience)
        self._files = files = NodeFiles(
            plan, self._member, args.scratch, self._storage, spool, masker, in_hold=bool(tenant)
        )
        if plan.persist and plan.packs is not None:
            self._member = self._member._replace(folder=files.workspace.cwd)
        # An update must outlast the allocation. What a hold is sent need not.
        inbox = RunFolder(plan.output_dir, plan.run_id).updates
        blobs = Blobs([args.blobs, os.path.join(args.scratch, "blobs") if plan.idle else inbox])

        address, ports = args.leader, candidate_ports(plan.run_id, plan.ports)
        self._server = self._recorder = depot = None
        if args.node == 0:
            from .control.run_state import Ways
            from .control.server import Server
            from .recorder import Recorder

            depot, digest = Depot(args.scratch, blobs), hashlib.sha256(plan_text).hexdigest()
            ways = Ways(args.rejoin, bool(args.blamed_file), args.slices)
            self._server = Server(
                plan, digest, self._member, secrets[TOKEN], ways, args.loopback, depot.serve
            )
            self._recorder = Recorder(
                self._server.coordinator, spool, files, self._describe, notices
            )
            address, ports = "127.0.0.1", [self._server.port]
        link = Link(plan, secrets[TOKEN], self._member, address, ports, processes.wake)
        self._run = run = Participant(
            plan, self._member, args.rejoin, link, stops, processes, spool
        )
        self._duty = Duty(
            args, plan, plan_text, secrets, spool, processes, run, files, blobs, depot, tenant
        )

    def live(self) -> Verdict:
        run = self._run
        try:
            self._join()
            self._duty.serve()
        except Ending:
            pass
        except (FaultError, OSError, PackError) as error:
            run.complain(fault_of(error, self._member.index))
        except Exception:
            run.complain(failures.crashed(self._member.index, threads.traceback_text()))
        self._duty.successors.dismiss()
        run.say(run.report._replace(ready=False, turn=None))
        if run.stop and run.report.leaving:
            # Member 0 must have heard, or it would wait out `node_timeout` for this one.
            self._processes.wait(lambda: run.directive.phase is not Phase.RUNNING, 5)
            self._outlast_workers()
            run.go_alone(run.stop)
        else:
            self._duty.finalize()
        self._processes.stop((), signal.SIGTERM, 2, lambda: run.force)
        self._files.rescue_strays()
        run.reach(Barrier(Stage.FINISHED))
        self._processes.wait(lambda: run.directive.verdict)
        assert run.directive.verdict
        return run.directive.verdict

    @property
    def leaves_unnoticed(self) -> bool:
        """It has no rank and goes alone, so it has nothing to say of the run."""
        run = self._run
        return self._member.index > 0 and run.alone and run.is_spare

    def clean_up(self, verdict: Event | None) -> None:
        """Leave the verdict beside the artifacts, and nothing else that is the agent's own."""
        storage, alone = self._storage, self._run.alone
        if verdict and self._member.index < _WITNESSES:
            storage.soon(lambda: self._files.history.add(verdict))
        if self._server and not alone:
            storage.soon(lambda: shutil.rmtree(self._duty.outputs.shared, ignore_errors=True))
        with contextlib.suppress(OSError):
            os.unlink(self._duty.context)
        self._files.clean_up(all_ended=not alone)

    def await_others(self) -> None:
        """A scheduler may kill the other members as soon as one exits, so all finish first."""
        run, told = self._run, Barrier(Stage.TOLD)
        run.reach(told)
        self._processes.wait(
            lambda: run.directive.barrier >= told or (run.link.closed_for() or 0) > 2, _FAREWELL
        )
        if self._server and not run.alone:
            self._server.linger(5)

    def was_signalled(self, verdict: Verdict) -> bool:
        """A suspension reaches the members one by one, so another's TERM may herald this one's."""
        if verdict.failure and verdict.failure.kind == "preempted":
            patience = min(2 + self._plan.nodes / 5, _FAREWELL)
            self._processes.wait(lambda: self._stops.signalled, patience)
        return self._stops.signalled

    def _outlast_workers(self) -> None:
        """In an elastic job, a member that loses the coordinator cuts its workers' saving short."""
        server, run, processes = self._server, self._run, self._processes
        if server and self._plan.elastic:
            left = run.stopped_at + self._plan.grace + 2 - time.monotonic()
            processes.wait(lambda: run.force or not server.coordinator.has_workers, left, every=0.1)

    def _join(self) -> None:
        run, fault = self._run, None
        is_replacement = self._plan.elastic and self._member.index and self._args.rejoin
        if is_replacement and self._member.requeues and (verdict := self._files.success()):
            run.adopt(verdict)
            raise Ending
        try:
            self._open_link()
            self._files.set_up(self._plan_text, self._args.blobs)
            self._duty.finalizes = True
        except FaultError as error:
            fault = error
        self._duty.enter_phase("join")
        # Even after a failure, so that no late member is left waiting for this one.
        run.await_unless_ending(lambda: run.directive.assignment)
        attempt = self._spool.attempt
        self._storage.soon(lambda: self._files.artifacts.record_system(attempt))
        if fault:
            raise fault

    def _describe(self) -> None:
        self._files.history.describe(self._args.ref, self._args.index)

    def _open_link(self) -> None:
        """Member 0 first learns what the earlier allocations left."""
        link, args = self._run.link, self._args
        try:
            if self._server:
                link.past = self._files.past(args.suspended)
                self._spool.attempt, self._spool.requeues = link.past.attempt, link.past.requeues
                if not link.past.plan:  # Or that of an update is there.
                    self._storage.soon(self._describe)
        finally:
            self._spool.event(Start(self._member.host, self._plan.procs_per_node))
            self._duty.enter_phase("unpack")
            link.open()
            self._processes.on_wake = self._refresh

    def _refresh(self) -> None:
        """Called whenever the main thread waits."""
        run = self._run
        self._watch_storage()
        run.refresh()
        self._duty.take_seat()
        if self._recorder:
            self._recorder.refresh(run.directive)

    def _watch_storage(self) -> None:
        run, stalled = self._run, self._storage.silence() > STALL
        if stalled != run.report.stalled:
            run.say(run.report._replace(stalled=stalled))
            news = "answers again"
            if stalled:
                news = "does not answer. What uses it waits until it does, or the run is stopped"
            self._spool.note(f"the storage of {self._plan.output_dir} {news}")

    def _patience(self) -> float:
        """For how long to wait for storage that does not answer."""
        plan, run = self._plan, self._run
        if run.force:
            return STALL
        if run.stop or run.directive.cause:
            return max(STALL, min(plan.grace, _LONGEST_PATIENCE_WHEN_STOPPING))
        return max(STALL, min(plan.node_timeout, plan.time_limit or plan.node_timeout))
