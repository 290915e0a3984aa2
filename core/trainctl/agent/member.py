"""A node's whole life: unpack, join, prepare, train until the run ends, finalize, and report."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import time

from .control import wire
from .control.link import Link
from .control.participant import Crew, Ending
from .control.stops import Stops
from .files.artifacts import Artifacts
from .files.exec_context import save_session, session_path
from .files.packs import PackError
from .files.workspace import Workspace
from .logs.pump import Pump
from .logs.secrets import TOKEN, Masker
from .logs.spool import Spool
from .plan import Json, Plan
from .process import diagnosis as failures
from .process.children import Processes
from .process.diagnosis import NodeError
from .process.environment import Environment
from .process.guardian import Guardian
from .process.node import Host
from .steps.runner import Steps
from .workers.attempt import Attempt
from .workers.devices import DeviceMemory

_FAREWELL = 60.0


class Node:
    def __init__(
        self,
        args: argparse.Namespace,
        plan: Plan,
        secrets: dict[str, str],
        spool: Spool,
        guardian: Guardian,
    ) -> None:
        self._args = args
        self._plan = plan
        self._spool = spool
        self._masker = masker = Masker(secrets)
        self._phase = ""
        self._finalizes = False
        self._session = session_path(args.work, plan.run_id, args.node)
        # A folder for each start, as an earlier one may have left files that are the user's.
        self._folder = os.path.join(args.work, f"{int(time.time() * 1000)}-{args.node}")
        scratch = os.path.join(self._folder, "scratch")
        os.makedirs(scratch, mode=0o700)
        jobs_scratch = os.path.join(scratch, "job")  # The job may empty it.
        os.mkdir(jobs_scratch)
        self._workspace = Workspace(plan, os.path.join(self._folder, "code"))
        self._artifacts = Artifacts(plan, args.node, spool, masker)
        processes = Processes(Pump(spool.write, masker), guardian)
        stops = Stops(plan, args.node, args.stop_file, processes.wake)

        report: Json = {"next": args.requeue, "requeues": args.requeue}
        host, ports = args.leader, wire.candidate_ports(plan.run_id)
        self._server = None
        if args.node == 0:
            from .control.server import Server

            report = self._artifacts.history(args.requeue)
            self._server = Server(plan, secrets[TOKEN], args.requeue, args.rejoin, args.loopback)
            host, ports = "127.0.0.1", [self._server.port]
        spool.attempt, spool.requeues = report["next"], report["requeues"]
        identity = {"node": args.node, "generation": args.requeue}
        link = Link(plan, secrets[TOKEN], identity, host, ports, report, processes.wake)
        self._crew = Crew(plan, args.node, args.rejoin, link, stops, processes, spool)
        self._crew.on_attempt = self._on_attempt
        given = {
            **self._variables(jobs_scratch),
            **{n: secrets[n] for n in plan.secrets if n in secrets},
        }
        self._host = Host(
            plan, args.node, args.leader, scratch, processes, self._environment(given)
        )
        parcels = self._server.parcels if self._server else {}
        self._steps = Steps(self._host, self._crew, spool, masker, self._workspace, parcels)

    def run(self, plan_text: bytes) -> Json:
        """Gives the verdict."""
        crew = self._crew
        self._spool.event(
            "start",
            host=self._args.host or os.uname().nodename,
            procs_per_node=self._plan.procs_per_node,
        )
        try:
            self._join(plan_text)
            if self._prepare():
                self._train()
        except Ending:
            pass
        except NodeError as error:
            crew.complain(error.trouble)
        except (OSError, PackError) as error:
            node = self._args.node
            crew.complain(
                failures.cannot_run(node, f"node {node}: {error}", _disk_advice(error)).trouble
            )
        crew.link.update(ready=False, turn=None)
        if crew.leaving and crew.stop:
            # Node 0 must have heard, or it would wait out `node_timeout` for this node.
            self._host.processes.wait(lambda: crew.directive["halt"] or not crew.directive["go"], 5)
            crew.go_alone(crew.stop)
        else:
            self._finalize()
        self._host.processes.stop((), signal.SIGTERM, 2, lambda: crew.force)
        self._artifacts.rescue(self._workspace.root, self._workspace.strays())
        crew.link.update(mark=wire.FINISHED)
        self._host.processes.wait(lambda: crew.directive["verdict"])
        return dict(crew.directive["verdict"])

    def clean_up(self) -> None:
        crew = self._crew
        self._artifacts.copy_logs()
        with contextlib.suppress(OSError):
            os.unlink(self._session)
        self._workspace.tidy(all_ended=not crew.alone)
        shutil.rmtree(self._host.scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(self._folder)
        if self._server and not crew.alone:
            shutil.rmtree(self._steps.outputs.shared, ignore_errors=True)

    def await_others(self) -> None:
        """A scheduler may kill the other nodes as soon as one exits, so all finish first."""
        crew = self._crew
        crew.link.update(mark=wire.TOLD)
        self._host.processes.wait(
            lambda: crew.directive["mark"] >= wire.TOLD or (crew.link.closed_for() or 0) > 2,
            _FAREWELL,
        )
        if self._server and not crew.alone:
            self._server.linger(5)

    def _join(self, plan_text: bytes) -> None:
        crew, trouble = self._crew, None
        self._enter_phase("unpack")
        try:
            self._unpack(plan_text)
        except NodeError as error:
            trouble = error
        self._enter_phase("join")
        # Even after a failure, so that no late node is left waiting for this one.
        crew.await_unless_ending(lambda: crew.directive["joined"])
        if trouble:
            raise trouble
        port = crew.link.port
        ports = {"TRAINCTL_LEADER_PORT": str(port), "TRAINCTL_SPARE_PORT": str(port + wire.SPARE)}
        self._host.environment.absorb(dict(ports))

    def _unpack(self, plan_text: bytes) -> None:
        plan, node = self._plan, self._args.node
        for variable, path in plan.mounts.items():
            if not os.path.exists(path):
                message = f"node {node} has no {path}, which is ${variable}"
                raise failures.cannot_run(
                    node, message, "Bind the mount to a path that every node sees."
                )
        try:
            self._artifacts.begin(plan_text)
        except OSError as error:
            message = f"node {node} cannot write to the output folder {plan.output_dir}: {error}"
            advice = (
                _disk_advice(error) or "Set `output_root` to a place that the job may write to."
            )
            raise failures.cannot_run(node, message, advice) from error
        try:
            self._workspace.unpack(self._args.blobs)
        except (OSError, PackError) as error:
            message = f"node {node} cannot set up the code: {error}"
            raise failures.cannot_run(node, message, _disk_advice(error)) from error
        self._finalizes = True

    def _prepare(self) -> bool:
        """False if a step has ended the run."""
        crew, plan = self._crew, self._plan
        try:
            for index, step in enumerate(plan.steps):
                if crew.ending:
                    raise Ending
                self._enter_phase(step.phase)
                self._save_session()
                mark = 2 * index + 1
                if not step.rehearsal:
                    self._steps.prepare(step, mark)
                elif not crew.directive["rehearsed"]:
                    self._rehearse(index, mark)
                crew.link.update(mark=mark + 1)
                if step.ends_run:
                    self._finalizes = False
                    return False
        finally:
            self._artifacts.record_environment(self._host.environment.for_step())
        if any(step.rehearsal for step in plan.steps) and self._args.node == 0:
            self._artifacts.remember("rehearsed")
        return True

    def _rehearse(self, index: int, mark: int) -> None:
        from .workers.rehearsal import rehearse

        args, crew, steps = self._args, self._crew, self._plan.steps
        launch = ["--plan", args.plan, "--node", str(args.node), "--leader", args.leader]
        launch += ["--port", str(crew.link.port + wire.REHEARSAL), "--scratch", self._host.scratch]
        crew.link.update(rehearsal="running")
        rehearse(self._host, crew, self._steps, self._workspace, steps[index], mark, launch)
        if not any(step.rehearsal for step in steps[index + 1 :]):
            crew.link.update(rehearsal="done")

    def _train(self) -> None:
        crew, link = self._crew, self._crew.link
        memory = (
            DeviceMemory(self._host, crew) if self._plan.restarts or self._args.rejoin else None
        )
        self._workspace.note_workers_starting()

        def another_attempt() -> bool:
            return bool(
                crew.directive["joined"] and crew.directive["attempt"] > link.report["finished"]
            )

        while True:
            link.update(ready=True)
            crew.await_unless_ending(lambda: crew.directive["go"] and another_attempt())
            number = crew.directive["attempt"]
            link.update(ready=False)
            self._spool.event("phase", phase="train")
            self._save_session()
            Attempt(self._host, crew, self._spool, self._workspace).run()
            link.update(finished=number)
            crew.await_unless_ending(another_attempt)
            if memory:
                memory.await_free()

    def _finalize(self) -> None:
        crew = self._crew
        crew.barrier(wire.FINALIZE)
        wanted = self._finalizes and crew.directive["joined"]
        for index, step in enumerate(self._plan.finalize if wanted else (), 1):
            self._enter_phase("finalize")
            self._steps.finalize(step, wire.FINALIZE + index)

    def _on_attempt(self) -> None:
        directive = self._crew.directive
        self._host.environment.absorb({"TRAINCTL_ATTEMPT": str(directive["attempt"])})
        if self._args.node == 0:
            self._artifacts.remember(
                f"attempt{directive['attempt']}-requeues{directive['requeues']}"
            )
            if directive["restarted_for"]:
                self._spool.event("restart", failure=directive["restarted_for"])

    def _enter_phase(self, phase: str) -> None:
        if phase != self._phase:
            self._phase = phase
            self._spool.event("phase", phase=phase)

    def _save_session(self) -> None:
        env, cwd = self._host.environment.for_step(), self._workspace.cwd
        save_session(self._session, cwd, env, self._masker, self._args.secrets, self._plan.secrets)

    def _variables(self, scratch: str) -> dict[str, str]:
        plan = self._plan
        return {
            "TRAINCTL_RUN_ID": plan.run_id,
            "TRAINCTL_NODE_RANK": str(self._args.node),
            "TRAINCTL_NNODES": str(plan.nodes),
            "TRAINCTL_PROCS_PER_NODE": str(plan.procs_per_node),
            "TRAINCTL_WORLD_SIZE": str(plan.nodes * plan.procs_per_node),
            "TRAINCTL_LEADER_ADDR": self._args.leader,
            "TRAINCTL_OUTPUT_DIR": plan.output_dir,
            "TRAINCTL_ARTIFACTS_DIR": self._artifacts.folder,
            "TRAINCTL_CODE_DIR": self._workspace.root,
            "TRAINCTL_SCRATCH_DIR": scratch,
            **plan.mounts,
        }

    def _environment(self, given: dict[str, str]) -> Environment:
        plan = self._plan
        user = list(plan.user_env)
        if plan.pythonpath:
            folders = (
                os.path.normpath(os.path.join(self._workspace.root, p)) for p in plan.pythonpath
            )
            user.append({"name": "PYTHONPATH", "value": ":".join(folders), "mode": "prepend"})
        return Environment.of_node(os.environ, given, plan.env, user)


def _disk_advice(error: Exception) -> str:
    full = "No space left" in str(error) or "quota exceeded" in str(error)
    return "The disk is full: free some space, or use a larger one." if full else ""
