"""What the members and the coordinator say to one another.

Each side sends its whole state every time, so after a reconnect nothing has to be replayed.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from .codec import Json
from .events import Progress
from .failures import Failure, Fault
from .plan import Revision
from .requests import Pause, Request, StackGroup
from .verdicts import Verdict


class Phase(enum.IntEnum):
    """Where the whole run stands. docs/architecture.md has the diagram."""

    JOINING = 0
    """Some member has yet to join."""
    PREPARING = 1
    """An attempt is assigned. Members run the steps, or wait for one to be replaced."""
    RUNNING = 2
    """The attempt's workers run."""
    STOPPING = 3
    """The attempt has failed, and its workers are being stopped."""
    ENDING = 4
    """There will be no further attempt. Whatever still runs is being stopped."""
    FINALIZING = 5
    """Nothing else runs, and the members run the `finalize` steps."""
    DECIDED = 6
    """There is a verdict."""


class Stage(enum.IntEnum):
    """The parts of a member's life in which it meets barriers."""

    PREPARE = 0
    FINALIZE = 1
    FINISHED = 2
    """It has nothing left to do but hear the verdict."""
    TOLD = 3
    """It has stored the verdict, so a scheduler may kill it."""


class Barrier(NamedTuple):
    """A point that every member passes. They compare in the order in which they come."""

    stage: Stage = Stage.PREPARE
    number: int = 0

    def next(self) -> Barrier:
        return Barrier(self.stage, self.number + 1)


class Milestone(NamedTuple):
    """How far a member has come in an attempt that has services or roles.

    Each `ready` of the Plan is one, in their order. Then come STARTED and WORKERS_GONE.
    """

    attempt: int = -1
    number: int = 0


STARTED = 1 << 20
WORKERS_GONE = STARTED + 1
"""A background role has no workers in this sense: nobody waits for its end."""
NO_MILESTONE = Milestone()
FIRST_BARRIER = Barrier()
NO_PROGRESS = Progress()


class Member(NamedTuple):
    """One agent of the allocation. It is not a rank: an assignment gives it one."""

    index: int  # type: ignore[assignment]  # It hides `tuple.index`, which nothing uses.
    """The scheduler's number for it. Member 0 coordinates."""
    host: str
    """The name by which an operator would drain it."""
    session: str
    """Tells this process from an earlier or later one with its index."""
    requeues: int = 0
    """How often its scheduler had restarted the job when it began."""
    address: str | None = None
    """Where the coordinator sees it. Member 0 is at the address that the scheduler gave."""
    folder: str | None = None
    """Its working directory, if that is a copy of the code with `persist` links."""


class Seat(NamedTuple):
    """A member's part in an assignment."""

    rank: int
    """Its node rank in the whole job."""
    role: str = ""


class Assignment(NamedTuple):
    """What one attempt runs. Each member hears only of its own seat, beside this."""

    plan: str
    """The Plan's digest."""
    attempt: int
    requeues: int
    nodes: int
    masters: tuple[str | None, ...] = ()
    """The address of each role's first member, as in `Roster`."""
    switches: int = 0
    """How often the Plan has changed. Members prepare anew each time."""


class Roster(NamedTuple):
    """Each node rank's address: None for member 0's, and empty where the rank is vacant.

    It grows with the job, so it is sent apart from the directives, and only when it has changed.
    """

    addresses: tuple[str | None, ...] = ()


class Past(NamedTuple):
    """What a member knows of the run so far. A new coordinator goes on from that."""

    attempt: int = 0
    """The attempt to begin with, and below, the requeues that are spent by then."""
    requeues: int = 0
    failures: tuple[Failure, ...] = ()
    coordinator_host: str | None = None
    """Where the last attempt's coordinator was."""
    started: float | None = None
    """When the run's nodes first joined."""
    allocated: float | None = None
    """When this allocation's nodes joined. Only a member that was there says so."""
    first_run_id: str | None = None
    rehearsed: bool = False
    excused: int = 0
    """The restarts that are not charged to `restarts`."""
    suspensions: int = 0
    """The requeues that are not charged to `requeues`."""
    counted: int | None = None
    """That of the last `AttemptStart`, where the scheduler may have suspended the job since."""
    blamed: tuple[str, ...] = ()
    plan: str | None = None
    """The digest of the Plan that stands. Any other is on trial."""
    switches: int = 0
    code: tuple[Revision, ...] = ()


class Guest(NamedTuple):
    """A run in a hold. `plan` and `secrets` are the digests of files that member 0 has."""

    run: str
    plan: str
    secrets: str
    nodes: int
    stop: str = ""
    """The first line for its agents' stop files."""
    force: bool = False


class Hold(NamedTuple):
    """What a hold's members are to do."""

    next_run: str
    """The next guest's id is chosen ahead, so that its workers can be started ahead."""
    guest: Guest | None = None
    over: bool = False


class Pairing(NamedTuple):
    """A member's part in one round of testing the fabric."""

    name: str
    side: int
    """The member on side 0 listens."""
    address: str | None
    """That member's, unless it is member 0."""
    port: int


class Personal(NamedTuple):
    """What one member alone is told, with each directive."""

    seat: Seat | None = None
    turn: Barrier | None = None
    benched: bool = False
    """Its host is at fault, so it gets no seat again."""
    pairing: Pairing | None = None


class Stacks(NamedTuple):
    """A member's answer when the coordinator asks where its workers are."""

    attempt: int
    groups: tuple[StackGroup, ...]


class Survey(NamedTuple):
    """A member's answer when a client asks where its workers are."""

    name: str
    groups: tuple[StackGroup, ...]


class Report(NamedTuple):
    """A member's whole state."""

    barrier: Barrier = FIRST_BARRIER
    """The last one that it has reached."""
    prepared: bool = False
    """It has run the Plan's steps."""
    ready: bool = False
    """It is prepared, and nothing of an earlier attempt is left."""
    milestone: Milestone = NO_MILESTONE
    finished: int = -1
    """The last attempt whose processes are all gone."""
    turn: Barrier | None = None
    """Where it wants, or has, the turn to install."""
    rehearsing: bool = False
    rehearsed: bool = False
    progress: Progress = NO_PROGRESS
    trained: int = -1
    """The last attempt in which an update on trial has surely made a step."""
    stacks: Stacks | None = None
    survey: Survey | None = None
    tested: str = ""
    """The name of its last pairing, and below, how that went."""
    passed: bool = False
    fault: Fault | None = None
    stop: Fault | None = None
    """What its scheduler has ordered."""
    force: bool = False
    leaving: bool = False
    """The scheduler will replace this member alone, and the others go on."""
    stalled: bool = False
    """The output folder's storage does not answer it."""
    pauses: tuple[Pause, ...] = ()
    hosted: str = ""
    """In a hold, the last guest of which nothing is left here."""
    lost_guest: bool = False
    """That guest's agent here ended without having agreed with the others."""


class Hello(NamedTuple):
    """A member's first message on each connection. Reports follow."""

    member: Member
    past: Past
    report: Report
    standing: Personal = Personal()
    """What it was last told, which a new coordinator keeps to."""


class Directive(NamedTuple):
    """The run's whole state, which every member is told."""

    phase: Phase = Phase.JOINING
    coordinator: Member | None = None
    assignment: Assignment | None = None
    """None until all have joined."""
    past: Past | None = None
    """What a member is to tell a new coordinator."""
    barrier: Barrier = FIRST_BARRIER
    """The last one that every member has reached."""
    milestone: Milestone = NO_MILESTONE
    """The same among those that still run the attempt."""
    ports: tuple[int, ...] = ()
    """The attempt's MASTER_PORT, for each role."""
    restarted_for: Failure | None = None
    stacks: bool = False
    """Members are to say where their workers are."""
    survey: str = ""
    """The like for a client, with the name that the answers are to bear."""
    pairing: str = ""
    """The round of the test in pairs that is under way."""
    force: bool = False
    cause: Fault | None = None
    """Why the run is ending, unless it has succeeded."""
    verdict: Verdict | None = None
    hold: Hold | None = None
    roster: Roster = Roster()
    """Filled in by the member that hears it."""

    @property
    def ending(self) -> bool:
        return self.phase >= Phase.ENDING


class Transfer(NamedTuple):
    """A request to get or put a `once` step's result, on a connection of its own."""

    step: str
    """Or the digest of a file that a client has sent."""
    put: bool = False
    whole: bool = False
    """Send the pack even if shared storage has it."""


class StepResult(NamedTuple):
    """What a `once` step made. The pack of its outputs follows, unless it is `shared`."""

    exports: Json
    """Each value in the pieces between mentions of the code's folder; None to unset."""
    digest: str | None = None
    size: int = 0
    shared: str | None = None
    """The pack's path on shared storage."""


class Handshake(NamedTuple):
    """One of the three lines by which both ends of a connection prove the run's token."""

    challenge: str = ""
    proof: str = ""
    transfer: Transfer | None = None
    request: Request | None = None
