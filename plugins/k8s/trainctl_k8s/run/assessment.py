"""What a look at the cluster finds."""

from __future__ import annotations

import enum

import attrs

from trainctl import Event, Observation
from trainctl_k8s.run.handle import Ending


class Missing(enum.Enum):
    """The part of an ended run's story that the cluster has lost, and lasting storage may have."""

    NOTHING = enum.auto()
    DETAILS = enum.auto()
    RESULT = enum.auto()
    """Any failure in the observation is then only a guess."""


@attrs.frozen
class Assessment:
    """An observation of a job, and what is left to do about it."""

    seen: Observation
    halt: Ending | None = None
    """The reason for which a client should end the job, if it cannot go on."""
    missing: Missing = Missing.NOTHING
    resume_from: Event | None = None
    """The last event of a suspended job that has no storage, for a client to leave with it."""
