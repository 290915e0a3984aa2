"""The Plan as it travels. It always goes with the agent that reads it, so it has no version."""

from __future__ import annotations

import itertools
import json
import signal
from typing import Literal, NamedTuple

from .codec import Json, decode
from .failures import FailureKind

Launcher = Literal["direct", "torchrun", "none", "single"]
"""`none` is one process on each of a role's nodes, and `single` is one on its first."""


class Step(NamedTuple):
    """A bash script to run before the workers or after them."""

    phase: str
    name: str
    run: str
    scope: str
    timeout: float | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    when: str
    bake: bool
    parallel: bool
    rehearsal: bool
    ends_run: bool
    origin: str
    remembered: bool = False
    """A hold runs it again only if its text or inputs have changed."""


class Variable(NamedTuple):
    """One change to the environment."""

    name: str
    value: str
    mode: str
    origin: str = ""
    workers_only: bool = False


class Wrapper(NamedTuple):
    """A script that runs a worker's command, for some ranks or for all."""

    name: str
    run: str
    ranks: tuple[int, ...] | None
    needs: str | None


class Expand(NamedTuple):
    """A word of the command, in which each worker's own variables are filled in."""

    expand: str


class Ready(NamedTuple):
    """How a service or a role shows that others can use it: a port opens, or a script passes."""

    port: int | None
    run: str | None
    timeout: float


class Service(NamedTuple):
    """A bash script to run beside the workers, on the nodes of some roles."""

    name: str
    run: str
    roles: tuple[str, ...]
    once: bool
    """Only on the first of those nodes."""
    ready: Ready | None
    required: bool


class Role(NamedTuple):
    """What some of the nodes run, as a world of their own. A job without roles has one, unnamed."""

    name: str
    nodes: int
    procs_per_node: int
    launcher: Launcher
    command: tuple[str | Expand, ...]
    wrappers: tuple[Wrapper, ...] = ()
    env: tuple[Variable, ...] = ()
    user_env: tuple[Variable, ...] = ()
    ready: Ready | None = None
    background: bool = False
    warm_start: bool = False

    @property
    def has_ranks(self) -> bool:
        return self.launcher in ("direct", "torchrun")


class Rule(NamedTuple):
    """What a failure means if its last lines match a pattern."""

    pattern: str
    kind: FailureKind | None
    advice: str
    echo: bool
    host_fault: bool = False


class Notify(NamedTuple):
    """The secret that holds a webhook's URL, and the events that are posted to it."""

    url: str
    on: tuple[str, ...]


class Revision(NamedTuple):
    """A Plan that a run has had, by its digest, and the first attempt that ran it."""

    attempt: int
    plan: str
    snapshot: str | None = None
    commit: str | None = None


class Plan(NamedTuple):
    """All that an agent knows of a run."""

    run_id: str
    name: str
    nodes: int
    spares: int
    min_nodes: int
    procs_per_node: int
    image: str | None
    machine: str
    memory_query: str | None
    process_query: str | None
    ports: tuple[int, ...]
    """The lowest and the highest that the run may use."""
    packs: tuple[str, ...] | None
    cwd: str
    pythonpath: tuple[str, ...]
    persist: tuple[str, ...]
    mounts: Json
    """The path of each mount, by the variable that names it."""
    output_dir: str
    output_lasts: bool
    cache_dir: str | None
    shared_environment: bool
    env: tuple[Variable, ...]
    user_env: tuple[Variable, ...]
    secrets: tuple[str, ...]
    steps: tuple[Step, ...]
    services: tuple[Service, ...]
    checks: tuple[Step, ...]
    pair_test: Step | None
    finalize: tuple[Step, ...]
    roles: tuple[Role, ...]
    """In the order in which they start, and take the node ranks."""
    rules: tuple[Rule, ...]
    restarts: int
    requeues: int
    time_limit: float | None
    step_pattern: str | None
    step_timeout: float | None
    fail_on_nan: bool
    hang_timeout: float | None
    start_timeout: float
    node_timeout: float
    stop_signal: str
    grace: float
    description: Json
    """What the run says of itself beside its artifacts. The agent only stores it."""
    snapshot: str | None = None
    commit: str | None = None
    snapshots_dir: str | None = None
    """Where the packs are kept for whoever repeats the run."""
    notify: Notify | None = None
    debug: bool = False
    idle: float | None = None
    """Only a hold has it: for how long the nodes are kept while nothing runs."""

    @property
    def members(self) -> int:
        return self.nodes + self.spares

    def ranks_by_role(self, nodes: int) -> dict[str, range]:
        """The node ranks of each, in an assignment of so many. Only a lone role can shrink."""
        ends = itertools.accumulate(role.nodes for role in self.roles)
        return {
            role.name: range(end - role.nodes, min(end, nodes))
            for role, end in zip(self.roles, ends)
        }

    @property
    def main_role(self) -> Role:
        """Its steps are the run's."""
        return [role for role in self.roles if not role.background][-1]

    @property
    def elastic(self) -> bool:
        """Whether the job can go on without one of its members."""
        return self.min_nodes < self.members

    @property
    def lease(self) -> float:
        """For how long a member's workers may run on with no word from the coordinator."""
        shortened = max(10.0, self.node_timeout / 30)
        return min(self.node_timeout, shortened) if self.elastic else self.node_timeout

    @property
    def heartbeat(self) -> float:
        timeouts = (self.lease, self.hang_timeout, self.step_timeout)
        return max(0.05, min(5.0, *(timeout / 6 for timeout in timeouts if timeout)))

    @property
    def signal_number(self) -> int:
        return int(signal.Signals[self.stop_signal])


def read_plan_text(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read()
    if data.startswith(b"\x1f\x8b"):
        import gzip

        return gzip.decompress(data)
    return data


def parse_plan(text: bytes) -> Plan:
    return decode(Plan, json.loads(text))
