"""Running the Plan's steps on a node, in time with the others."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
from typing import Callable, Mapping

from ..control.participant import Crew, Ending
from ..files.packs import PackError
from ..files.workspace import Workspace
from ..logs.secrets import Masker
from ..logs.spool import Spool
from ..plan import Json, Step
from ..process import diagnosis as failures
from ..process.diagnosis import FINAL, NodeError
from ..process.environment import Exports
from ..process.node import Host
from ..process.scripts import Result, run_script, write_script
from .outputs import Outputs, is_glob

_BAKED = "/opt/trainctl/baked"


class Steps:
    def __init__(
        self,
        host: Host,
        crew: Crew,
        spool: Spool,
        masker: Masker,
        workspace: Workspace,
        parcels: dict[str, tuple[Json, str | None]],
    ) -> None:
        self._host = host
        self._crew = crew
        self._spool = spool
        self._masker = masker
        self._workspace = workspace
        self._parcels = parcels
        self.outputs = Outputs(host.plan, workspace.root, host.scratch, spool.note)

    def prepare(self, step: Step, mark: int) -> None:
        """Run a step before the workers. It may use `mark` and the next."""
        crew = self._crew
        try:
            if step.scope == "node":
                self._take_turn(step, mark)
                return
            crew.barrier(mark)
            if self._host.node == 0:
                self._produce(step)
            crew.barrier(mark + 1)
            if self._host.node != 0:
                self._receive(step)
        except (OSError, PackError) as error:
            message = f"step {step.name} on node {self._host.node}: {error}"
            raise failures.cannot_run(self._host.node, message, step=step.name) from error

    def finalize(self, step: Step, mark: int) -> None:
        """Only a forced stop cuts it short. A failure is reported, and the next step still runs."""
        crew, node = self._crew, self._host.node
        crew.barrier(mark)
        succeeded = not crew.directive["cause"]
        wanted = step.when == "always" or (step.when == "success") == succeeded
        if not wanted or (step.scope == "once" and node != 0):
            return
        try:
            if crew.force:
                raise Ending
            self._host.environment.absorb(self.execute(step, lambda: crew.force))
            return
        except NodeError as error:
            trouble = error.trouble
        except (Ending, OSError) as error:
            reason = str(error) or "it was stopped"
            message = f"step {step.name} did not finish on node {node}: {reason}"
            trouble = failures.cannot_run(node, message, step=step.name).trouble
        if succeeded:
            crew.complain(trouble)
        else:
            self._spool.note(f"{trouble['failure']['message']}, after the run had failed")

    def execute(
        self,
        step: Step,
        interrupt: Callable[[], object],
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> Exports:
        """Run its script here. Raises NodeError if it fails, and Ending if it is interrupted."""
        host = self._host
        self._spool.event("step", step=step.name)
        oom_kills = failures.oom_kills()
        script = write_script(host.scratch, step.name, step.run)
        result = self._run(step, script, interrupt, env, cwd)
        if result.code == 128 + signal.SIGTERM and not result.timed_out:
            # A scheduler may signal the step a moment before the agent.
            host.processes.wait(interrupt, 1)
        if result.interrupted or (result.code and self._crew.stop and interrupt()):
            raise Ending
        self._spool.event("exit", step=step.name, code=result.code)
        if result.code or result.timed_out:
            raise NodeError(self._trouble(step, result, failures.oom_kills() > oom_kills))
        return result.exports

    def _run(
        self,
        step: Step,
        script: str,
        interrupt: Callable[[], object],
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> Result:
        host = self._host
        warnings = os.path.join(host.scratch, "warnings")
        env = {**(env or host.environment.for_step()), "TRAINCTL_WARNINGS": warnings}
        source = f"node {host.node} {step.name}"
        cwd = cwd or self._workspace.cwd
        result = run_script(host.processes, script, env, cwd, source, step.timeout, interrupt)
        with contextlib.suppress(OSError), open(warnings, errors="replace") as file:
            os.unlink(warnings)
            for line in filter(None, file.read(1 << 14).splitlines()):
                self._spool.note(line)
        return result

    def _trouble(self, step: Step, result: Result, out_of_memory: bool) -> Json:
        host = self._host
        who = f"step {step.name} on node {host.node}"
        trouble = failures.of_process(
            host.plan.rules, who, result.code, result.signalled, result.output, out_of_memory
        )
        failure = {**trouble["failure"], "node": host.node, "step": step.name}
        if failure["kind"] in ("exit", "signal") or trouble["grade"] == failures.ECHO:
            failure["kind"] = "step"
        if trouble["grade"] == failures.ECHO:
            failure["advice"] = ""
            if step.rehearsal:  # Give the node with the real cause time to say so.
                host.processes.wait(lambda: self._crew.ending, 5)
        if result.timed_out:
            failure["message"] = f"{who} did not finish within {step.timeout:g}s"
            failure.update(
                kind="step", exit_code=128 + signal.SIGTERM, advice="Raise its `timeout`."
            )
        return {**trouble, "grade": FINAL, "failure": failure}

    def _take_turn(self, step: Step, mark: int) -> None:
        plan, crew = self._host.plan, self._crew
        installs = step.phase == "install_dependencies" and not step.parallel
        if installs and plan.shared_environment and plan.nodes > 1:
            crew.link.update(turn=mark)
            crew.await_unless_ending(lambda: crew.directive["turn"] == mark)
        self._produce(step)
        crew.link.update(turn=None)

    def _produce(self, step: Step) -> None:
        """Get the step's result from the image, from the cache, or by running it."""
        host, outputs = self._host, self.outputs
        key = None
        exports = self._from_image(step) if step.bake else None
        if exports is None:
            key = outputs.cache_key(step, host.environment.for_step())
            if key and outputs.restore(key):
                self._spool.say(
                    f"step {step.name}: its inputs are unchanged, so it is taken from the cache"
                )
                key, exports = None, {}
            else:
                exports = self.execute(step, lambda: self._crew.ending)
                self._check_outputs(step)
        host.environment.absorb(exports)
        paths = outputs.matches(step.outputs)
        self._workspace.note_copies(paths)
        # The cache holds files alone, so it cannot stand for a step that exports.
        key = key if paths and not exports and host.node == 0 else None
        shares = step.scope == "once" and host.plan.nodes > 1
        path, digest = outputs.pack(paths) if paths and (key or shares) else (None, None)
        if key and path and digest:
            outputs.store(key, path, digest)
        if shares:
            hidden = {name: text and self._portable(text) for name, text in exports.items()}
            self._parcels[step.name] = ({**outputs.describe(path, digest), "exports": hidden}, path)

    def _portable(self, text: str) -> list[str]:
        """A value, less the secrets and this node's own path to the code."""
        return [self._masker.hide(part) for part in text.split(self._workspace.root)]

    def _from_image(self, step: Step) -> Exports | None:
        host = self._host
        folder = host.environment.for_step().get("TRAINCTL_BAKED_DIR", _BAKED)
        marker = os.path.join(folder, hashlib.sha256(os.fsencode(step.run)).hexdigest())
        if os.path.isfile(marker):
            result = self._run(step, marker, lambda: self._crew.ending)
            if result.interrupted:
                raise Ending
            if not result.code:
                self._spool.say(f"step {step.name} is baked into the image, so it is skipped")
                return result.exports
        if host.plan.image:
            nodes = 1 if step.scope == "once" else host.plan.nodes
            self._spool.note(
                f"step {step.name} is not baked into this image, so {nodes} "
                f"node{'s are' if nodes > 1 else ' is'} about to run it, and may hit a package "
                "server at once. `trainctl bake` prints a Dockerfile that holds it."
            )
        return None

    def _check_outputs(self, step: Step) -> None:
        for pattern in self.outputs.missing(step.outputs):
            message = f"step {step.name} made nothing that matches its output {pattern!r}"
            if not is_glob(pattern):
                advice = "`outputs` are relative to the code's root."
                raise failures.cannot_run(self._host.node, message, advice, step.name)
            self._spool.note(message)

    def _receive(self, step: Step) -> None:
        crew, processes = self._crew, self._host.processes
        while True:
            try:
                header = self.outputs.fetch(crew.link, step)
                break
            except ConnectionError:
                if processes.wait(lambda: crew.ending, 0.5):
                    raise Ending from None
        self._workspace.note_copies(self.outputs.matches(step.outputs))
        root, reveal = self._workspace.root, self._masker.reveal
        exports = {name: p and root.join(map(reveal, p)) for name, p in header["exports"].items()}
        self._host.environment.absorb(exports)
