"""The faults of the processes that an attempt starts."""

from __future__ import annotations

from ..process.children import Child
from ..process.diagnosis import diagnose
from ..process.node import Node
from ..protocol.failures import Fault, Grade


def fault_of(node: Node, who: str, child: Child, out_of_memory: bool = False) -> Fault:
    """Of one that has ended, and should not have. Even its exit code 0 must fail the run."""
    output, code = node.processes.pump.flush(child.stream), child.code or 0
    found = diagnose(node.plan.rules, who, code, child.signalled, output, out_of_memory)
    where = found.failure._replace(node=node.index, role=node.role.name or None)
    return found.with_failure(where._replace(exit_code=code or 1))


def ended_early(fault: Fault, child: Child, advice: str) -> Fault:
    """The same, where all that is wrong with a clean exit is its time."""
    if child.code:
        return fault
    failure = fault.failure
    message = f"{failure.message}, before the job's end"
    return Fault(Grade.WORKER, failure._replace(kind="exit", message=message, advice=advice))
