"""What `clean` asks of a scheduler, and what it is told."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from trainctl.model.status import RunInfo


@attrs.frozen(kw_only=True)
class Cleaning:
    """What may go from a cluster. Whatever any other run needs must stay."""

    ended: Sequence[tuple[RunInfo, Mapping[str, Any]]]
    """The runs whose leftovers may go, with their refs. Some may have none any more."""
    before: float
    """Code that has been used since this time stays, as does a job that has ended since."""
    everyone: bool = False
    """Code may go even if nothing shows that it is this user's."""
    remove: bool = False
    """Without it, nothing is changed."""


@attrs.frozen(kw_only=True)
class Leftover:
    """One old thing that `clean` removes."""

    kind: str
    name: str
    paths: tuple[str, ...]
    """Its files or objects."""
    size: int = 0
    """In bytes."""
