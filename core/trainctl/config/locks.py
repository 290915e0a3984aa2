"""What a target locks, and the error for a later layer that changes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from trainctl.config.nodes import Node
from trainctl.errors import UsageError
from trainctl.model.items import Step


class Lock(NamedTuple):
    """One entry of a target's `locked`: a dotted key, or a step's name."""

    name: str
    target: str
    node: Node
    is_key: bool

    def refusal(self, where: str, change: str) -> UsageError:
        return UsageError(
            f"{where}: {change}, which the target {self.target!r} locks ({self.node.where}); "
            "leave that out, or ask whoever keeps the target"
        )


class Locks(NamedTuple):
    """One target's locks, and what decides the steps of a job that adds nothing to the target."""

    locks: tuple[Lock, ...]
    steps: Mapping[str, tuple[Step, ...]]
    """By the recipe's key that lists them."""
    skip: tuple[str, ...]
    later_plugins: frozenset[str]
    """Those that only later layers select."""


def is_within(key: str, other: str) -> bool:
    """Whether a dotted key is the other, or lies below it."""
    return f"{key}.".startswith(f"{other}.")
