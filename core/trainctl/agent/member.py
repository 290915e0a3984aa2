"""A member's whole life: join, run each assignment that it is given, finalize, hear the verdict."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import time

from . import threads
from .arguments import RunArguments
from .control import wire
from .control.link import Link
from .control.participant import Ending, Participant
from .control.ports import REHEARSAL, SPARE, candidate_ports
from .control.stops import Stops
from .control.transfers import Depot
from .files.exec_context import context_path, save_context
from .files.node_files import NodeFiles, advice_on
from .files.packs import PackError
from .files.storage import STALL, Storage
from .logs.pump import Pump
from .logs.secrets import TOKEN, Masker
from .logs.spool import Spool
from .process.children import Processes
from .process.environment import Environment
from .process.guardian import Guardian
from .process.node import Node
from .protocol import failures
from .protocol.control import Assignment, Barrier, Member, Pairing, Phase, Seat, Stage
from .protocol.events import Event, PhaseStart, Start
from .protocol.failures import FaultError
from .protocol.plan import Plan, Variable
from .protocol.verdicts import Verdict
from .steps.outputs import Outputs
from .steps.runner import Steps
from .workers.attempt import Attempt
from .workers.devices import DeviceMemory
from .workers.successors import Successors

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
        scratch: str,
    ) -> None:
        self._args = args
        self._plan = plan
        self._plan_text = plan_text
        self._spool = spool
        self._masker = masker = Masker(secrets)
        self._phase = ""
        self._finalizes = False
        self._assignment: Assignment | None = None
        self._seat: Seat | None = None
        self._context = context_path(args.work, plan.run_id, args.node)
        self._member = Member(args.node, args.host, wire.nonce(), args.requeue)

        self._processes = processes = Processes(Pump(spool.write, masker), guardian)
        self._stops = stops = Stops(plan, args.node, args.stop_file, processes.wake)
        self._storage = Storage(plan, processes, self._patience)
        self._files = files = NodeFiles(plan, self._member, scratch, self._storage, spool, masker)
        self._workspace = files.workspace
        if plan.persist and plan.packs is not None:
            self._member = self._member._replace(folder=files.workspace.cwd)
        self._node = Node(plan, args.node, scratch, processes, self._environment(secrets))

        address, ports = args.leader, candidate_ports(plan.run_id, plan.ports)
        self._server = self._recorder = depot = None
        if args.node == 0:
            from .control.coordinator import Ways
            from .control.server import Server
            from .recorder import Recorder

            depot, digest = Depot(scratch), hashlib.sha256(plan_text).hexdigest()
            ways = Ways(args.rejoin, bool(args.blamed_file), args.slices)
            self._server = Server(
                plan, digest, self._member, secrets[TOKEN], ways, args.loopback, depot.serve
            )
            self._recorder = Recorder(self._server.coordinator, spool, files)
            address, ports = "127.0.0.1", [self._server.port]
        link = Link(plan, secrets[TOKEN], self._member, address, ports, processes.wake)
        self._run = Participant(plan, self._member, args.rejoin, link, stops, processes, spool)
        self._successors = Successors(self._node, spool)
        self._outputs = Outputs(plan, self._workspace.root, scratch, self._storage, spool.note)
        self._steps = Steps(
            self._node, self._run, spool, masker, self._workspace, self._outputs, depot
        )

    def live(self) -> Verdict:
        run = self._run
        try:
            self._join()
            self._serve()
        except Ending:
            pass
        except FaultError as error:
            run.complain(error.fault)
        except (OSError, PackError) as error:
            index = self._member.index
            run.complain(
                failures.cannot_run(index, f"node {index}: {error}", advice_on(error)).fault
            )
        except Exception:
            run.complain(failures.crashed(self._member.index, threads.traceback_text()))
        self._successors.dismiss()
        run.say(run.report._replace(ready=False, turn=None))
        if run.stop and run.report.leaving:
            # Member 0 must have heard, or it would wait out `node_timeout` for this one.
            self._processes.wait(lambda: run.directive.phase is not Phase.RUNNING, 5)
            self._outlast_workers()
            run.go_alone(run.stop)
        else:
            self._finalize()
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
            storage.soon(lambda: shutil.rmtree(self._outputs.shared, ignore_errors=True))
        with contextlib.suppress(OSError):
            os.unlink(self._context)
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
            self._finalizes = True
        except FaultError as error:
            fault = error
        self._enter_phase("join")
        # Even after a failure, so that no late member is left waiting for this one.
        run.await_unless_ending(lambda: run.directive.assignment)
        attempt = self._spool.attempt
        self._storage.soon(lambda: self._files.artifacts.record_system(attempt))
        if fault:
            raise fault
        port = run.link.port
        self._node.environment.absorb(
            {"TRAINCTL_LEADER_PORT": str(port), "TRAINCTL_SPARE_PORT": str(port + SPARE)}
        )

    def _open_link(self) -> None:
        """Member 0 first learns what the earlier allocations left."""
        link, history, args = self._run.link, self._files.history, self._args
        try:
            if self._server:
                link.past = self._files.past(args.suspended)
                self._spool.attempt, self._spool.requeues = link.past.attempt, link.past.requeues
                self._storage.soon(lambda: history.describe(args.ref, args.index))
        finally:
            self._spool.event(Start(self._member.host, self._plan.procs_per_node))
            self._enter_phase("unpack")
            link.open()
            self._processes.on_wake = self._refresh

    def _serve(self) -> None:
        """Wait for an assignment, prepare its Plan if that is new, run it, report; and again."""
        run, prepared, memory = self._run, None, None
        while True:
            assert self._assignment
            if self._assignment.plan != prepared:
                prepared = self._assignment.plan
                if not self._prepare():
                    return
                if self._plan.restarts or self._args.rejoin or self._plan.elastic:
                    memory = DeviceMemory(self._node, run, self._spool.note)
                self._files.watch_for_strays()
                if run.is_spare:  # so that a bad one is known before it is needed
                    self._check()
                self._save_context()
                run.say(run.report._replace(prepared=True))
                self._await_seat()
            else:
                self._await_seat()
                if memory:
                    memory.await_free()
            self._check()
            # The history must have this attempt, or a later allocation would use its number.
            self._storage.settle(STALL)
            run.say(run.report._replace(ready=True))
            run.await_unless_ending(
                lambda: run.is_spare or (run.pending() and run.directive.phase >= Phase.RUNNING)
            )
            attempt = self._assignment.attempt
            run.say(run.report._replace(ready=False))
            if run.is_spare:
                continue
            if self._member.folder:
                self._files.restore_former_folders(attempt)
            self._phase = ""
            self._enter_phase("train")
            self._save_context()
            Attempt(self._node, run, self._spool, self._files, self._successors, attempt).run()
            run.say(run.report._replace(finished=attempt))

    def _await_seat(self) -> None:
        """Until it has a rank in an attempt that it has yet to run."""
        run = self._run

        def pairing() -> Pairing | None:
            asked = run.personal.pairing
            return asked if asked and asked.name != run.report.tested else None

        def is_called() -> object:
            if run.is_spare:
                self._enter_phase("benched" if run.personal.benched else "spare")
                self._successors.dismiss()
            return run.pending() or pairing()

        while not run.pending():
            run.await_unless_ending(is_called)
            if asked := pairing():
                self._steps.test_pair(asked, self._args.leader)

    def _check(self) -> None:
        if self._plan.checks:
            self._enter_phase("check")
            self._steps.check()

    def _prepare(self) -> bool:
        """Run the steps. False if one has ended the run."""
        run, plan = self._run, self._plan
        try:
            for number, step in enumerate(plan.steps):
                if run.ending:
                    raise Ending
                self._enter_phase(step.phase)
                self._save_context()
                barrier = Barrier(Stage.PREPARE, 2 * number + 1)
                if not step.rehearsal:
                    self._steps.prepare(step, barrier)
                elif not (run.is_spare or (run.directive.past and run.directive.past.rehearsed)):
                    self._rehearse(number, barrier)
                run.reach(barrier.next())
                if step.ends_run:
                    self._finalizes = False
                    return False
        finally:
            env = self._node.environment.for_step()
            self._storage.soon(lambda: self._files.artifacts.record_environment(env))
        if self._server and any(step.rehearsal for step in plan.steps):
            self._storage.soon(self._files.history.note_rehearsed)
        return True

    def _rehearse(self, number: int, barrier: Barrier) -> None:
        from .workers.rehearsal import rehearse

        run, node, steps = self._run, self._node, self._plan.steps
        launch = ["--plan", self._args.plan, "--node", str(node.index), "--leader", node.master]
        launch += ["--port", str(run.link.port + REHEARSAL), "--scratch", node.scratch]
        run.say(run.report._replace(rehearsing=True))
        rehearse(
            node, run, self._steps, self._workspace, self._storage, steps[number], barrier, launch
        )
        if not any(step.rehearsal for step in steps[number + 1 :]):
            run.say(run.report._replace(rehearsing=False, rehearsed=True))

    def _finalize(self) -> None:
        run = self._run
        run.meet_at(Barrier(Stage.FINALIZE))
        wanted = self._finalizes and self._assignment
        for number, step in enumerate(self._plan.finalize if wanted else (), 1):
            self._enter_phase("finalize")
            self._steps.finalize(step, Barrier(Stage.FINALIZE, number))

    def _refresh(self) -> None:
        """Called whenever the main thread waits."""
        run = self._run
        self._watch_storage()
        run.refresh()
        assignment, seat = run.directive.assignment, run.personal.seat
        if assignment and (assignment, seat) != (self._assignment, self._seat):
            self._assignment, self._seat = assignment, seat
            master = assignment.master or self._args.leader
            self._node.take_seat(seat, assignment.nodes, master)
            first_run_id = run.link.past.first_run_id or self._plan.run_id
            self._node.environment.absorb(
                {"TRAINCTL_ATTEMPT": str(assignment.attempt), "TRAINCTL_FIRST_RUN_ID": first_run_id}
            )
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

    def _enter_phase(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._spool.event(PhaseStart(phase))

    def _save_context(self) -> None:
        env, cwd = self._node.environment.for_step(), self._workspace.cwd
        secrets, names, port = self._args.secrets, self._plan.secrets, self._run.link.port
        save_context(self._context, cwd, env, self._masker, secrets, names, port)

    def _environment(self, secrets: dict[str, str]) -> Environment:
        plan, root = self._plan, self._workspace.root
        given = {
            "TRAINCTL_RUN_ID": plan.run_id,
            "TRAINCTL_PROCS_PER_NODE": str(plan.procs_per_node),
            "TRAINCTL_LEADER_ADDR": self._args.leader,
            "TRAINCTL_OUTPUT_DIR": plan.output_dir,
            "TRAINCTL_ARTIFACTS_DIR": self._files.artifacts.folder,
            "TRAINCTL_CODE_DIR": root,
            "TRAINCTL_SCRATCH_DIR": self._files.jobs_scratch,
            **plan.mounts,
            **{name: secrets[name] for name in plan.secrets if name in secrets},
        }
        user = list(plan.user_env)
        if plan.pythonpath:
            folders = (os.path.normpath(os.path.join(root, path)) for path in plan.pythonpath)
            user.append(Variable("PYTHONPATH", ":".join(folders), "prepend"))
        return Environment.of_node(os.environ, given, plan.env, user)
