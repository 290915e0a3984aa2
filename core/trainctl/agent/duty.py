"""What a member does once it has joined: prepare each Plan that it is given, and run it."""

from __future__ import annotations

import hashlib
import os
import signal
from typing import TYPE_CHECKING

from .arguments import RunArguments
from .control import transfers
from .control.participant import Ending, Participant
from .control.ports import REHEARSAL, variables_of
from .files.blobs import Blobs
from .files.exec_context import Saved, Whereabouts, context_path, save_context
from .files.node_files import NodeFiles, advice_on
from .files.packs import PackError
from .files.storage import STALL
from .logs.secrets import SHARED_TOKEN
from .logs.spool import Spool
from .process.children import Processes
from .process.environment import Environment, with_token
from .process.node import Node
from .protocol import failures
from .protocol.control import Barrier, Pairing, Phase, Stage
from .protocol.events import PhaseStart
from .protocol.failures import Fault, FaultError, Grade
from .protocol.plan import Plan, Variable, parse_plan, read_plan_text
from .steps.outputs import Outputs
from .steps.runner import Steps
from .workers.attempt import Attempt
from .workers.devices import DeviceMemory
from .workers.successors import Successors

if TYPE_CHECKING:
    from .holds.tenant import Tenant

_BARRIERS_OF_A_PLAN = 1 << 20


def fault_of(error: Exception, index: int) -> Fault:
    if isinstance(error, FaultError):
        return error.fault
    return failures.cannot_run(index, f"node {index}: {error}", advice_on(error)).fault


class Duty:
    """A member's work, by whichever Plan the current assignment names."""

    def __init__(
        self,
        args: RunArguments,
        plan: Plan,
        plan_text: bytes,
        secrets: dict[str, str],
        spool: Spool,
        processes: Processes,
        run: Participant,
        files: NodeFiles,
        blobs: Blobs,
        depot: transfers.Depot | None,
        tenant: Tenant | None,
    ) -> None:
        self._args = args
        self._secrets = secrets
        self._spool = spool
        self._run = run
        self._files = files
        self._storage = files.storage
        self._blobs = blobs
        self._depot = depot
        self._tenant = tenant
        self._phase = ""
        self._plan_path = args.plan
        self._first = hashlib.sha256(plan_text).hexdigest()
        self._unused: str | None = self._first
        """The digest of the Plan whose code is unpacked, until a step has run in it."""
        self._seated: object = None
        self._memory: DeviceMemory | None = None
        self.context = context_path(args.work, plan.run_id, args.node)
        self.finalizes = False
        plan = self._with_tokens(plan)
        self._node = Node(plan, args.node, args.scratch, processes, self._environment(plan))
        self.successors = Successors(self._node, spool, tenant.waiting if tenant else None)
        self._equip()

    def _equip(self) -> None:
        node, files = self._node, self._files
        self.outputs = Outputs(
            node.plan, files.workspace.root, node.scratch, self._storage, self._spool.note
        )
        self._steps = Steps(node, self._run, self._spool, files, self.outputs, self._depot)

    def serve(self) -> None:
        """Until the run is ending, which raises `Ending`, or a step has ended it."""
        run = self._run
        try:
            while True:
                assert run.directive.assignment
                run.serving = run.directive.assignment.switches
                try:
                    return self._serve_plan(run.directive.assignment.plan)
                except Ending:
                    if run.is_over:
                        raise
        finally:
            run.serving = None

    def finalize(self) -> None:
        self._run.meet_at(Barrier(Stage.FINALIZE))
        wanted = self.finalizes and self._seated
        for number, step in enumerate(self._node.plan.finalize if wanted else (), 1):
            self.enter_phase("finalize")
            self._steps.finalize(step, Barrier(Stage.FINALIZE, number))

    def take_seat(self) -> None:
        """Called whenever there may be news of the assignment."""
        run, node = self._run, self._node
        assignment, seat, roster = run.directive.assignment, run.personal.seat, run.directive.roster
        if assignment and (assignment, seat, roster) != self._seated:
            self._seated = assignment, seat, roster
            masters, addresses = (
                [self._args.leader if address is None else address for address in listed]
                for listed in (assignment.masters, roster.addresses)
            )
            node.take_seat(seat, assignment.nodes, masters, addresses)
            first_run_id = run.link.past.first_run_id or node.plan.run_id
            node.environment.absorb(
                {
                    "TRAINCTL_ATTEMPT": str(assignment.attempt),
                    "TRAINCTL_FIRST_RUN_ID": first_run_id,
                    **variables_of(run.link.port),
                }
            )

    def enter_phase(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._spool.event(PhaseStart(phase))

    def _serve_plan(self, digest: str) -> None:
        """Raises `Ending` when the run has another Plan, too."""
        run = self._run
        run.say(run.report._replace(prepared=False, ready=False, turn=None, rehearsing=False))
        try:
            if digest != self._unused:
                self._switch_to(digest)
            self._unused = None
            if self._prepare():
                self._run_attempts()
        except (FaultError, OSError, PackError) as error:
            fault = fault_of(error, self._node.index)
            if run.on_trial and fault.failure.kind != "node_lost":
                self._await_way_back(fault)
            raise

    def _await_way_back(self, fault: Fault) -> None:
        """An update's failure ends nothing. It returns only if the others have made it stand."""
        run = self._run

        def stands() -> bool:
            if assignment := run.pending():
                run.complain(Fault(Grade.WORKER, fault.failure))
                run.say(run.report._replace(finished=assignment.attempt, ready=False, turn=None))
            return not run.on_trial

        run.await_unless_ending(lambda: not run.ending and stands())

    def _switch_to(self, digest: str) -> None:
        node, own = self._node, os.path.join(self._node.scratch, "blobs")
        self._unused = None
        self.enter_phase("unpack")
        node.processes.stop(self.successors.groups(), signal.SIGTERM, 5)  # What steps started.
        self._plan_path = self._args.plan
        if digest != self._first:
            self._plan_path = transfers.obtain(self._run, self._blobs, digest, own)
        plan = self._with_tokens(parse_plan(read_plan_text(self._plan_path)))
        packs = [transfers.obtain(self._run, self._blobs, each, own) for each in plan.packs or ()]
        self._files.switch_to(plan, packs)
        node.plan, node.environment, self._seated = plan, self._environment(plan), None
        self.take_seat()
        self._equip()

    def _run_attempts(self) -> None:
        run, node, files, plan = self._run, self._node, self._files, self._node.plan
        has_run = self._memory is not None
        if not has_run and (plan.restarts or self._args.rejoin or plan.elastic):
            self._memory = DeviceMemory(node, run, self._spool.note)
        files.watch_for_strays()
        if run.is_spare:  # so that a bad one is known before it is needed
            self._check()
        self._save_context()
        run.say(run.report._replace(prepared=True))
        while True:
            self._await_seat()
            if self._memory and has_run:
                self._memory.await_free()
            has_run = True
            self._check()
            # The history must have this attempt, or a later allocation would use its number.
            self._storage.settle(STALL)
            run.say(run.report._replace(ready=True))
            run.await_unless_ending(
                lambda: run.is_spare or (run.pending() and run.directive.phase >= Phase.RUNNING)
            )
            run.say(run.report._replace(ready=False))
            if assignment := run.pending():
                self._run_attempt(assignment.attempt)
                run.say(run.report._replace(finished=assignment.attempt))

    def _run_attempt(self, number: int) -> None:
        run, node, files, plan = self._run, self._node, self._files, self._node.plan
        if plan.idle:
            from .holds.keeper import Keeper

            self.enter_phase("hold")
            Keeper(self._args, node, run, self._spool, self._blobs).keep()
            return
        files.begin_attempt(number)
        if node.index == 0:
            files.share_code()
        self._phase = ""
        self.enter_phase("train")
        attempt = Attempt(node, run, self._spool, files, self.successors, number)
        self._save_context(attempt.environment)
        attempt.run()
        if self._tenant:
            self._tenant.learn(node, attempt, self.successors.lessons)

    def _await_seat(self) -> None:
        """Until it has a rank in an attempt that it has yet to run."""
        run = self._run

        def pairing() -> Pairing | None:
            asked = run.personal.pairing
            return asked if asked and asked.name != run.report.tested else None

        def is_called() -> object:
            if run.is_spare:
                self.enter_phase("benched" if run.personal.benched else "spare")
                self.successors.dismiss()
            return run.pending() or pairing()

        while not run.pending():
            run.await_unless_ending(is_called)
            if asked := pairing():
                self._steps.test_pair(asked, self._args.leader)

    def _check(self) -> None:
        if self._node.plan.checks:
            self.enter_phase("check")
            self._steps.check()

    def _prepare(self) -> bool:
        """Run the steps. False if one has ended the run."""
        run, plan = self._run, self._node.plan
        first = (run.serving or 0) * _BARRIERS_OF_A_PLAN  # They only ever go up.
        try:
            for number, step in enumerate(plan.steps):
                if run.ending:
                    raise Ending
                self.enter_phase(step.phase)
                self._save_context()
                barrier = Barrier(Stage.PREPARE, first + 2 * number + 1)
                if not step.rehearsal:
                    self._steps.prepare(step, barrier)
                elif not (run.is_spare or (run.directive.past and run.directive.past.rehearsed)):
                    self._rehearse(number, barrier)
                run.reach(barrier.next())
                if step.ends_run:
                    self.finalizes = False
                    return False
        finally:
            env = self._node.environment.for_step()
            self._storage.soon(lambda: self._files.artifacts.record_environment(env))
        if self._depot and any(step.rehearsal for step in plan.steps):
            self._storage.soon(self._files.history.note_rehearsed)
        return True

    def _rehearse(self, number: int, barrier: Barrier) -> None:
        from .workers.rehearsal import rehearse

        run, node, steps = self._run, self._node, self._node.plan.steps
        launch = ["--plan", self._plan_path, "--node", str(node.index), "--leader", node.master]
        launch += ["--port", str(run.link.port + REHEARSAL), "--scratch", node.scratch]
        run.say(run.report._replace(rehearsing=True))
        rehearse(
            node,
            run,
            self._steps,
            self._files.workspace,
            self._storage,
            steps[number],
            barrier,
            launch,
        )
        if not any(step.rehearsal for step in steps[number + 1 :]):
            run.say(run.report._replace(rehearsing=False, rehearsed=True))

    def _save_context(self, environment: Environment | None = None) -> None:
        args, node, plan = self._args, self._node, self._node.plan
        folders = self._spool.folder, plan.output_dir, self._blobs.folders
        where = Whereabouts(args.secrets, args.sealed, node.scratch, *folders)
        env, cwd = (environment or node.environment).for_step(), self._files.workspace.cwd
        saved = Saved(cwd, env, plan.secrets, self._run.link.port, where)
        save_context(self.context, saved, self._spool.masker)

    def _with_tokens(self, plan: Plan) -> Plan:
        token = self._secrets[SHARED_TOKEN]
        roles = tuple(role._replace(env=with_token(role.env, token)) for role in plan.roles)
        return plan._replace(env=with_token(plan.env, token), roles=roles)

    def _environment(self, plan: Plan) -> Environment:
        secrets, root = self._secrets, self._files.workspace.root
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
        return Environment.inherited(os.environ).within(given, plan.env, user)
