"""The Plan, as planning/payload.py writes it. It always travels with the agent that reads it."""

from __future__ import annotations

import json
import signal
from typing import Any, Dict, NamedTuple

Json = Dict[str, Any]


class Step(NamedTuple):
    name: str
    phase: str
    run: str
    scope: str
    timeout: float | None
    inputs: list[str]
    outputs: list[str]
    when: str
    bake: bool
    parallel: bool
    rehearsal: bool
    ends_run: bool
    origin: str


class Plan(NamedTuple):
    run_id: str
    name: str
    nodes: int
    procs_per_node: int
    image: str | None
    machine: str
    memory_query: str | None
    packs: list[str] | None
    cwd: str
    pythonpath: list[str]
    persist: list[str]
    mounts: dict[str, str]
    output_dir: str
    output_lasts: bool
    cache_dir: str | None
    shared_environment: bool
    env: list[Json]
    user_env: list[Json]
    secrets: list[str]
    steps: list[Step]
    services: list[Step]
    finalize: list[Step]
    launcher: str
    wrappers: list[Json]
    command: list[str | Json]
    rules: list[Json]
    restarts: int
    requeues: int
    time_limit: float | None
    hang_timeout: float | None
    start_timeout: float
    node_timeout: float
    stop_signal: str
    grace: float

    @property
    def heartbeat(self) -> float:
        return max(0.05, min(5.0, self.node_timeout / 6, (self.hang_timeout or 60) / 6))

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
    fields = json.loads(text)
    for name in ("steps", "services", "finalize"):
        fields[name] = [Step(**step) for step in fields[name]]
    return Plan(**fields)
