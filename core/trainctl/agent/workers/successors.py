"""The next attempt's workers, which wait with their libraries imported."""

from __future__ import annotations

from ..logs.spool import Spool
from ..process import tree
from ..process.children import Child
from ..process.node import Node


class Successors:
    """One member's successors. They outlast the attempt that starts them."""

    def __init__(self, node: Node, spool: Spool) -> None:
        self._node = node
        self._spool = spool
        self._waiting: dict[int, Child] = {}

    def dismiss(self) -> None:
        """End those that wait."""
        for child in self._waiting.values():
            tree.kill_family(child.pid)
        self._waiting.clear()
