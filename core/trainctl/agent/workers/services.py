"""One attempt's services on one node."""

from __future__ import annotations

import os
import signal
from typing import Callable, Iterator

from ..files.node_files import NodeFiles
from ..files.service_folder import ServiceFolder
from ..logs.spool import Spool
from ..process import tree
from ..process.children import Child
from ..process.environment import Environment
from ..process.node import Node
from ..process.scripts import bash, write_script
from ..protocol.events import Exit
from ..protocol.failures import Fault
from ..protocol.plan import Service
from .faults import ended_early, fault_of
from .readiness import Probe

_GRACE = 2.0


class Services:
    """The programs that run beside the workers, until those have gone on every node."""

    def __init__(
        self, node: Node, environment: Environment, spool: Spool, files: NodeFiles, attempt: int
    ) -> None:
        self._node = node
        self._spool = spool
        self._files = files
        self._attempt = attempt
        self._env = environment.for_step()
        self._folder: ServiceFolder | None = None
        self._children: dict[Service, Child] = {}
        self._unseen: dict[Service, Child] = {}
        self._probes: dict[Service, Probe] = {}

    @property
    def groups(self) -> set[int]:
        return {child.pid for child in self._children.values()}

    def daemons(self) -> set[int]:
        """The groups that services have started, and left."""
        if not self._folder:
            return set()
        living, path = self._node.processes.living(self.groups), self._folder.path
        return {p.group for p in living if tree.has_variable(p.pid, "TRAINCTL_SERVICE_DIR", path)}

    @property
    def any_is_required(self) -> bool:
        return any(service.required for service in self._unseen)

    def start(self, service: Service) -> Probe | None:
        """If this node is to run it. Gives what tells when it is ready, if anything does."""
        node, cwd = self._node, self._files.workspace.cwd
        is_first = node.role.name == service.roles[0] and not node.role_rank
        if node.role.name not in service.roles or (service.once and not is_first):
            return None
        if not self._folder:
            key, tmpdir = f"{node.plan.run_id} {self._attempt}", self._env.get("TMPDIR", "")
            self._folder = ServiceFolder(key, node.rank, tmpdir, node.scratch)
            self._env["TRAINCTL_SERVICE_DIR"] = self._folder.path
        script = bash(write_script(node.scratch, service.name, service.run))
        source = node.label(f"node {node.index} {service.name}")
        child = node.processes.start(script, self._env, cwd, source)
        self._children[service] = self._unseen[service] = child
        if service.ready:
            places = ("localhost", node.address)
            self._probes[service] = Probe(
                node, self._who(service), service.ready, [child], self._env, cwd, places
            )
        return self._probes.get(service)

    def has_news(self) -> bool:
        return any(child.code is not None for child in self._unseen.values())

    def faults(self) -> Iterator[Fault]:
        """Of those that have ended since the last call, and that the job cannot do without."""
        for service, child in [each for each in self._unseen.items() if each[1].code is not None]:
            del self._unseen[service]
            self._node.processes.pump.flush(child.stream)
            self._spool.event(Exit(child.code, step=service.name))
            probe = self._probes.get(service)
            if service.required or (child.code and probe and not probe.passed):
                fault = fault_of(self._node, self._who(service), child)
                fault = ended_early(fault, child, "A `required` service must run to the end.")
                yield fault.with_failure(fault.failure._replace(step=service.name))
            elif child.code or not probe:  # Or it has only started a daemon.
                code = child.code
                self._spool.note(f"service {service.name} exited with code {code}; the job goes on")

    def stop(self, spare: set[int], hurry: Callable[[], object]) -> list[tree.Process]:
        """End every process outside the groups in `spare`. Gives those that will not die."""
        processes = self._node.processes
        stuck = processes.stop(spare, signal.SIGTERM, _GRACE, hurry)
        for child in self._children.values():
            processes.pump.flush(child.stream)
        if self._folder and os.path.isdir(self._folder.logs):
            self._files.storage.soon(self._keep_logs)
        elif self._folder:
            self._folder.remove()
        return stuck

    def _keep_logs(self) -> None:
        assert self._folder
        try:
            self._files.artifacts.keep_service_logs(self._folder.logs, self._attempt)
        finally:
            self._folder.remove()

    def _who(self, service: Service) -> str:
        return f"service {service.name} on node {self._node.index}"
