"""Running the Plan's steps on a node, in time with the others."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
from typing import Callable, Mapping

from ..control import transfers
from ..control.participant import Ending, Participant
from ..files.node_files import NodeFiles
from ..files.packs import PackError
from ..logs.spool import Spool
from ..process.diagnosis import diagnose, oom_kills
from ..process.environment import Exports
from ..process.node import Node
from ..process.scripts import Result, run_script, write_script
from ..protocol import failures
from ..protocol.control import Barrier, Pairing, StepResult
from ..protocol.events import Exit, StepStart
from ..protocol.failures import Fault, FaultError, Grade
from ..protocol.plan import Step
from ..protocol.verdicts import verdict_on
from .outputs import Outputs, is_glob
from .remembering import Remembering

_BAKED = "/opt/trainctl/baked"
_NOT_A_COMMAND = (126, 127)


class Steps:
    """The runner of steps on one node. A `once` step runs where rank 0 is.

    Member 0 has the `depot`, through which such a step's result reaches the others.
    """

    def __init__(
        self,
        node: Node,
        run: Participant,
        spool: Spool,
        files: NodeFiles,
        outputs: Outputs,
        depot: transfers.Depot | None,
    ) -> None:
        self._node = node
        self._run = run
        self._spool = spool
        self._masker = spool.masker
        self._workspace = workspace = files.workspace
        self._remembering = files.memo and Remembering(files.memo, node, workspace, outputs, spool)
        self._outputs = outputs
        self._depot = depot

    def prepare(self, step: Step, barrier: Barrier) -> None:
        """Run a step before the workers. It may use `barrier` and the next."""
        run, node = self._run, self._node
        try:
            if step.scope == "node":
                self._take_turn(step, barrier)
                return
            run.meet_at(barrier)
            if produces := node.rank == 0:
                self._produce(step)
            run.meet_at(barrier.next())
            if (
                self._depot
                and self._name_in_depot(step) not in self._depot.results
                and not produces
            ):
                self._produce(step)  # It has replaced the member 0 that had the result.
            elif not produces:
                self._receive(step)
        except (OSError, PackError) as error:
            message = f"step {step.name} on node {node.index}: {error}"
            raise failures.cannot_run(node.index, message, step=step.name) from error

    def check(self) -> None:
        """Run the job's `checks`. What they export is not kept."""
        for step in self._node.plan.checks:
            self.execute(step, lambda: self._run.ending)

    def test_pair(self, pairing: Pairing, leader: str) -> None:
        """Run this member's half of a test of the fabric, and report how it went."""
        run, node = self._run, self._node
        assert node.plan.pair_test
        pair = {"SIDE": pairing.side, "ADDR": pairing.address or leader, "PORT": pairing.port}
        env = node.environment.for_step()
        env.update({f"TRAINCTL_PAIR_{name}": str(value) for name, value in pair.items()})
        passed = False
        with contextlib.suppress(FaultError, Ending):
            self.execute(
                node.plan.pair_test, lambda: run.ending or run.personal.pairing != pairing, env
            )
            passed = True
        run.say(run.report._replace(tested=pairing.name, passed=passed))

    def finalize(self, step: Step, barrier: Barrier) -> None:
        """Only a forced stop cuts it short. A failure is reported, and the next step still runs."""
        run, node = self._run, self._node
        run.meet_at(barrier)
        succeeded = not run.directive.cause
        wanted = step.when == "always" or (step.when == "success") == succeeded
        if not wanted or run.is_spare or (step.scope == "once" and node.rank != 0):
            return
        try:
            if run.force:
                raise Ending
            node.environment.absorb(self.execute(step, lambda: run.force, self._with_result()))
            return
        except FaultError as error:
            fault = error.fault
        except (Ending, OSError) as error:
            reason = str(error) or "it was stopped"
            message = f"step {step.name} did not finish on node {node.index}: {reason}"
            fault = failures.cannot_run(node.index, message, step=step.name).fault
        if succeeded:
            run.complain(fault)
        else:
            self._spool.note(f"{fault.failure.message}, after the run had failed")

    def _with_result(self) -> dict[str, str]:
        """The environment of a `finalize` step."""
        node, directive = self._node, self._run.directive
        requeues = directive.assignment.requeues if directive.assignment else 0
        allowed = node.plan.requeues + (directive.past.suspensions if directive.past else 0)
        verdict = verdict_on(directive.cause, 0, requeues, allowed)
        return {
            **node.environment.for_step(),
            "TRAINCTL_RESULT": "requeued" if verdict.requeue else verdict.state,
            "TRAINCTL_EXIT_CODE": str(verdict.exit_code),
            "TRAINCTL_FAILURE": verdict.failure.message if verdict.failure else "",
        }

    def execute(
        self,
        step: Step,
        interrupt: Callable[[], object],
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> Exports:
        """Run its script here. Raises FaultError if it fails, and Ending if it is interrupted."""
        node = self._node
        self._spool.event(StepStart(step.name))
        killed_before = oom_kills()
        script = write_script(node.scratch, step.name, step.run)
        result = self._run_script(step, script, interrupt, env, cwd)
        if result.code == 128 + signal.SIGTERM and not result.timed_out:
            # A scheduler may signal the step a moment before the agent.
            node.processes.wait(interrupt, 1)
        if result.interrupted or (result.code and self._run.stop and interrupt()):
            raise Ending
        self._spool.event(Exit(result.code, step=step.name))
        if result.code or result.timed_out:
            raise FaultError(self._fault(step, result, oom_kills() > killed_before))
        return result.exports

    def _run_script(
        self,
        step: Step,
        script: str,
        interrupt: Callable[[], object],
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> Result:
        node = self._node
        warnings = os.path.join(node.scratch, "warnings")
        env = {**(env or node.environment.for_step()), "TRAINCTL_WARNINGS": warnings}
        source = f"node {node.index} {step.name}"
        cwd = cwd or self._workspace.cwd
        result = run_script(node.processes, script, env, cwd, source, step.timeout, interrupt)
        with contextlib.suppress(OSError), open(warnings, errors="replace") as file:
            os.unlink(warnings)
            for line in filter(None, file.read(1 << 14).splitlines()):
                self._spool.note(line)
        return result

    def _fault(self, step: Step, result: Result, out_of_memory: bool) -> Fault:
        node = self._node
        who = f"step {step.name} on node {node.index}"
        found = diagnose(
            node.plan.rules, who, result.code, result.signalled, result.output, out_of_memory
        )
        failure = found.failure._replace(node=node.index, step=step.name)
        if failure.kind in ("exit", "signal"):
            failure = failure._replace(kind="step")
        if found.grade is Grade.ECHO:
            failure = failure._replace(kind="step", advice="")
            if step.rehearsal:  # Give the node with the real cause time to say so.
                node.processes.wait(lambda: self._run.ending, 5)
        if result.timed_out:
            failure = failure._replace(
                kind="step",
                message=f"{who} did not finish within {step.timeout:g}s",
                exit_code=128 + signal.SIGTERM,
                advice="Raise its `timeout`.",
            )
        is_the_hosts = step.phase == "check" and result.code not in _NOT_A_COMMAND
        return Fault(Grade.FINAL, failure, host_fault=found.host_fault or is_the_hosts)

    def _take_turn(self, step: Step, barrier: Barrier) -> None:
        run = self._run
        installs = step.phase == "install_dependencies" and not step.parallel
        if installs and self._node.plan.shared_environment and self._node.plan.members > 1:
            run.say(run.report._replace(turn=barrier))
            run.await_unless_ending(lambda: run.personal.turn == barrier)
        self._produce(step)
        run.say(run.report._replace(turn=None))

    def _produce(self, step: Step) -> None:
        """Get the step's result, and pass it on to the cache and the other nodes."""
        node, outputs = self._node, self._outputs
        key = None

        def result() -> Exports:
            nonlocal key
            exports, key = self._result_of(step)
            return exports

        remembering = self._remembering if step.remembered else None
        exports = remembering.result_of(step, result) if remembering else result()
        node.environment.absorb(exports)
        paths = outputs.matches(step.outputs)
        self._workspace.note_copies(paths)
        # The cache holds files alone, so it cannot stand for a step that exports.
        key = key if paths and not exports and node.rank == 0 else None
        shares = step.scope == "once" and node.plan.members > 1
        path, digest = outputs.pack(paths) if paths and (key or shares) else (None, None)
        if key and path and digest:
            outputs.store(key, path, digest)
        if shares:
            hidden = {name: text and self._portable(text) for name, text in exports.items()}
            self._give(step, outputs.share(path, digest, hidden), path)

    def _result_of(self, step: Step) -> tuple[Exports, str | None]:
        """From the image, from the cache, or by running it; and the key to cache it under."""
        if step.bake and (exports := self._from_image(step)) is not None:
            return exports, None
        key = self._outputs.cache_key(step, self._node.environment.for_step())
        if key and self._outputs.restore(key):
            self._spool.say(
                f"step {step.name}: its inputs are unchanged, so it is taken from the cache"
            )
            return {}, None
        exports = self.execute(step, lambda: self._run.ending)
        self._check_outputs(step)
        return exports, key

    def _name_in_depot(self, step: Step) -> str:
        return f"{self._run.serving}/{step.name}"

    def _portable(self, text: str) -> list[str]:
        """A value, less the secrets and this node's own path to the code."""
        return [self._masker.hide(part) for part in text.split(self._workspace.root)]

    def _from_image(self, step: Step) -> Exports | None:
        node = self._node
        folder = node.environment.for_step().get("TRAINCTL_BAKED_DIR", _BAKED)
        marker = os.path.join(folder, hashlib.sha256(os.fsencode(step.run)).hexdigest())
        if os.path.isfile(marker):
            result = self._run_script(step, marker, lambda: self._run.ending)
            if result.interrupted:
                raise Ending
            if not result.code:
                self._spool.say(f"step {step.name} is baked into the image, so it is skipped")
                return result.exports
        if node.plan.image:
            nodes = 1 if step.scope == "once" else node.plan.members
            self._spool.note(
                f"step {step.name} is not baked into this image, so {nodes} "
                f"node{'s are' if nodes > 1 else ' is'} about to run it, and may hit a package "
                "server at once. `trainctl bake` prints a Dockerfile that holds it."
            )
        return None

    def _check_outputs(self, step: Step) -> None:
        for pattern in self._outputs.missing(step.outputs):
            message = f"step {step.name} made nothing that matches its output {pattern!r}"
            if not is_glob(pattern):
                advice = "`outputs` are relative to the code's root."
                raise failures.cannot_run(self._node.index, message, advice, step.name)
            self._spool.note(message)

    def _give(self, step: Step, result: StepResult, path: str | None) -> None:
        link, timeout = self._run.link, self._node.plan.node_timeout
        name = self._name_in_depot(step)
        if self._depot:
            self._depot.results[name] = (result, path)
        else:
            self._run.keep_trying(lambda: transfers.put(link, name, result, path, timeout))

    def _receive(self, step: Step) -> None:
        link, timeout = self._run.link, self._node.plan.node_timeout
        path = os.path.join(self._node.scratch, "incoming")

        def get(whole: bool) -> StepResult:
            return self._run.keep_trying(
                lambda: transfers.get(link, self._name_in_depot(step), path, timeout, whole=whole)
            )

        result = get(whole=False)
        try:
            if result.digest:
                self._outputs.unpack(result.shared or path, result.digest)
        except (OSError, PackError):
            if not (result.shared and result.digest):
                raise
            get(whole=True)  # This node does not see it yet.
            self._outputs.unpack(path, result.digest)
        os.unlink(path)
        self._workspace.note_copies(self._outputs.matches(step.outputs))
        root, reveal = self._workspace.root, self._masker.reveal
        exports = {name: p and root.join(map(reveal, p)) for name, p in result.exports.items()}
        self._node.environment.absorb(exports)
