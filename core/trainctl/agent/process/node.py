"""What the parts that run a member's processes all need."""

from __future__ import annotations

from ..protocol.control import Seat
from ..protocol.plan import Plan
from .children import Processes
from .environment import Environment

NO_RANK = -1


class Node:
    """The place where a member runs processes, and its seat in the current assignment."""

    def __init__(
        self, plan: Plan, index: int, scratch: str, processes: Processes, environment: Environment
    ) -> None:
        self.plan = plan
        self.index = index
        """The member's. Logs and failures go by it, and ranks do not."""
        self.scratch = scratch
        self.processes = processes
        self.environment = environment
        self.rank = self.nodes = 0
        self.role = self.master = ""

    def take_seat(self, seat: Seat | None, nodes: int, master: str) -> None:
        self.rank, self.role = seat or (NO_RANK, "")
        self.nodes, self.master = nodes, master
        self.environment.absorb(
            {
                "TRAINCTL_NODE_RANK": str(seat.rank) if seat else "",
                "TRAINCTL_NNODES": str(nodes),
                "TRAINCTL_WORLD_SIZE": str(nodes * self.plan.procs_per_node),
            }
        )
