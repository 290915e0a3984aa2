"""What the parts that run a node's processes all need."""

from __future__ import annotations

from typing import NamedTuple

from ..plan import Plan
from .children import Processes
from .environment import Environment


class Host(NamedTuple):
    plan: Plan
    node: int
    leader: str
    scratch: str
    processes: Processes
    environment: Environment
