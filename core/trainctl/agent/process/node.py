"""What the parts that run a member's processes all need."""

from __future__ import annotations

from typing import Sequence

from ..protocol.control import Seat
from ..protocol.plan import Plan, Role
from .children import Processes
from .environment import Environment, Exports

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
        """In the whole job, and below, in its role. A spare has the last role's keys."""
        self.role_rank = self.role_nodes = self.role_number = 0
        self.master = self.address = ""

    @property
    def role(self) -> Role:
        return self.plan.roles[self.role_number]

    def take_seat(
        self, seat: Seat | None, nodes: int, masters: Sequence[str], addresses: Sequence[str]
    ) -> None:
        """`masters` has an address for each role, and `addresses` for each node rank, or none."""
        roles = self.plan.ranks_by_role(nodes)
        self.rank, role = seat or (NO_RANK, self.plan.roles[-1].name)
        self.nodes, self.role_number = nodes, list(roles).index(role)
        self.role_rank, self.role_nodes = self.rank - roles[role].start, len(roles[role])
        self.master = masters[self.role_number]
        self.address = addresses[self.rank] if addresses else "localhost"
        workers = sum(len(roles[each.name]) * each.procs_per_node for each in self.plan.roles)
        variables: Exports = {
            "TRAINCTL_NODE_RANK": str(seat.rank) if seat else "",
            "TRAINCTL_NNODES": str(nodes),
            "TRAINCTL_WORLD_SIZE": str(workers),
            "TRAINCTL_HOSTS": ",".join(addresses) or None,
            "TRAINCTL_ROLE": (role or "default") if seat else "",
        }
        for (name, ranks), master in zip(roles.items(), masters) if role else ():
            prefix = "TRAINCTL_ROLE_" + name.upper().replace("-", "_")
            variables[f"{prefix}_ADDR"] = master
            variables[f"{prefix}_HOSTS"] = ",".join(addresses[ranks.start : ranks.stop]) or None
        self.environment.absorb(variables)

    def environment_of_role(self, port: int) -> Environment:
        """That of an attempt's workers and services, to whom their role is the world."""
        role = self.role
        given = {
            "TRAINCTL_NODE_RANK": self.role_rank,
            "TRAINCTL_NNODES": self.role_nodes,
            "TRAINCTL_PROCS_PER_NODE": role.procs_per_node,
            "TRAINCTL_WORLD_SIZE": self.role_nodes * role.procs_per_node,
            "TRAINCTL_ROLE_ADDR": self.master,
            "TRAINCTL_ROLE_PORT": port,
        }
        texts = {name: str(value) for name, value in given.items()}
        return self.environment.within(texts, role.env, role.user_env)

    def label(self, source: str) -> str:
        """What stands before a process's lines in the log."""
        return f"{self.role.name} {source}".lstrip()

    def who(self, rank: int | None = None) -> str:
        """A worker, as a message names it."""
        worker = f"rank {rank}" if rank is not None and self.role.has_ranks else "the program"
        return f"{worker}{self.role.name and ' of '}{self.role.name} on node {self.index}"
