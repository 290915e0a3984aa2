"""A run's block of ports, and the one on which its workers meet."""

from __future__ import annotations

import hashlib
import itertools
import re

from ..protocol.failures import Failure
from . import wire

BLOCK = 16
SPARE, REHEARSAL, FIRST_WORKER = 1, 2, 3
_CANDIDATES = 8
_IN_USE = "EADDRINUSE|[Aa]ddress already in use"


def candidate_ports(run_id: str, allowed: tuple[int, ...]) -> list[int]:
    """The first ports of the blocks that a run may take, between the two that are `allowed`."""
    lowest, highest = allowed
    blocks = (highest + 1 - lowest) // BLOCK
    digest = hashlib.sha256(run_id.encode()).digest()
    if blocks <= _CANDIDATES:
        numbers = [digest[0] + n for n in range(blocks)]
    else:
        numbers = [int.from_bytes(digest[4 * n : 4 * n + 4], "big") for n in range(_CANDIDATES)]
    return [lowest + number % blocks * BLOCK for number in numbers]


def variables_of(block: int) -> dict[str, str]:
    return {"TRAINCTL_LEADER_PORT": str(block), "TRAINCTL_SPARE_PORT": str(block + SPARE)}


class WorkerPorts:
    """The ports of a block that can be `MASTER_PORT`."""

    def __init__(self, block: int, loopback: bool) -> None:
        self._ports = [block + n for n in range(FIRST_WORKER, BLOCK)]
        self._loopback = loopback

    def first_choice(self, attempt: int, role: int = 0, roles: int = 1) -> int:
        """What `pick` gives that role, unless another program has one of the ports."""
        return self._ports[(attempt * roles + role) % len(self._ports)]

    def pick(self, attempt: int, roles: int) -> tuple[int, ...]:
        """One for each role, as their first nodes may be one machine."""
        first = self._ports.index(self.first_choice(attempt, 0, roles))
        ports = self._ports[first:] + self._ports[:first]
        free = (port for port in ports if wire.is_free(port, self._loopback))
        return tuple(dict.fromkeys([*itertools.islice(free, roles), *ports]))[:roles]

    def was_taken(self, port: int, failure: Failure) -> bool:
        """Whether a stranger got there first. It is asked once the workers are gone."""
        complaints = [line for line in failure.evidence.splitlines() if re.search(_IN_USE, line)]
        names_it = any(re.search(rf"\b{port}\b", line) for line in complaints)
        return names_it or (bool(complaints) and not wire.is_free(port, self._loopback))
