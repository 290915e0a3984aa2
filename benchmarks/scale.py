"""256 real agents on this machine, and one real node 0 with up to 2,047 simulated peers."""

from __future__ import annotations

import json
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from common import Figure, sandbox, show

import trainctl
from trainctl.agent.control import wire
from trainctl.agent.control.ports import candidate_ports
from trainctl.agent.protocol.control import (
    Barrier,
    Directive,
    Hello,
    Member,
    Past,
    Phase,
    Report,
    Stage,
)
from trainctl.agent.protocol.failures import Failure, Fault, Grade
from trainctl.testing import eventually

BARRIERS = 10
TOKEN = "benchmark"


def _real(nodes: int) -> float:
    """Seconds to pass a `once` step's barriers, and agree on the last node's failure."""
    with sandbox() as box:
        script = f'if [ "$RANK" = {nodes - 1} ]; then exit 42; fi; sleep 3600'
        box.recipe(nodes=nodes, compile=[{"run": "true", "scope": "once"}], run=script)
        start = time.perf_counter()
        box.cli("run", code=42, timeout=900)
        seconds = time.perf_counter() - start
        events = trainctl.read_events(trainctl.SpoolFolder(next(box.state.glob("local/*/spool"))))
    blamed = [e["failure"]["rank"] for e in events if e["type"] == "verdict" and e["agreed"]]
    if blamed != [nodes - 1] * nodes:
        raise RuntimeError(f"the agents do not agree: {blamed}")
    return seconds


class _Peer:
    """A simulated member, on a real connection."""

    def __init__(self, node: int, port: int) -> None:
        self._connection = wire.dial("127.0.0.1", port, TOKEN)
        self._connection.settimeout(120)
        self._lines = self._connection.makefile("rb")
        self._directive = Directive()
        member = Member(node, f"host{node}", str(node))
        self._connection.sendall(wire.line(Hello(member, Past(), Report())))

    def say(self, report: Report) -> None:
        self._connection.sendall(wire.line(report))

    def await_directive(self, wanted: Callable[[Directive], bool]) -> None:
        while not wanted(self._directive):
            line = self._lines.readline()
            if line.startswith(b"["):
                self._directive = wire.parse_directive(line)[1]

    def close(self) -> None:
        self._lines.close()
        self._connection.close()


def _all(peers: list[_Peer], report: Report, phase: Phase = Phase.PREPARING) -> None:
    """All say this, and wait until the run has come to that phase and their barrier."""
    for peer in peers:
        peer.say(report)
    for peer in peers:
        peer.await_directive(lambda told: told.phase >= phase and told.barrier >= report.barrier)


def _usage(pid: int) -> tuple[float, float]:
    """A process's CPU seconds and peak MB."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    seconds = sum(int(path.read_text().split()[0]) for path in threads) / 1e9
    return seconds, int(
        re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    ) / 1024


def _simulated(nodes: int) -> tuple[float, float]:
    """What node 0 spends on a join, barriers, a failure and its verdict, beyond its start."""
    with sandbox() as box:
        steps = [{"run": "true", "scope": "once"}] * (BARRIERS // 2)
        box.recipe(compile=steps, run="sleep 3600", skip=["check.shm", "check.disk"])
        box.cli("run", "--set", "run=true", "--set", "compile=[]", code=0)  # stores the blobs
        rendered = box.cli("render", code=0).stdout
        plan, _ = json.JSONDecoder().raw_decode(rendered[rendered.index("{") :])
        (box.root / "plan").write_text(json.dumps({**plan, "nodes": nodes}))
        (box.root / "secrets").write_text(json.dumps({"TRAINCTL_TOKEN": TOKEN}))
        agent = re.findall(r"utf8 (\S+) run", rendered)[0]
        command = [
            sys.executable,
            *trainctl.AGENT_PYTHON_FLAGS,
            agent,
            "run",
            "--node=0",
            "--loopback",
        ]
        command += [f"--{name}={box.root / name}" for name in ("plan", "secrets", "work")]
        command += ["--leader=127.0.0.1", f"--blobs={box.state}/blobs"]
        with subprocess.Popen(command, env=box.env) as guardian:
            try:
                spool = trainctl.SpoolFolder(box.root / "work" / "spool")
                eventually(
                    lambda: any(e.get("phase") == "join" for e in trainctl.read_events(spool)),
                    "node 0",
                )
                pid = int(
                    Path(f"/proc/{guardian.pid}/task/{guardian.pid}/children")
                    .read_text()
                    .split()[0]
                )
                before = _usage(pid)
                port = candidate_ports(plan["run_id"], plan["ports"])[0]
                peers = [_Peer(node, port) for node in range(1, nodes)]
                for number in range(1, BARRIERS + 1):
                    report = Report(Barrier(Stage.PREPARE, number))
                    _all(peers, report)
                _all(peers, report._replace(ready=True), Phase.RUNNING)
                failure = Failure("exit", "", exit_code=42, attempt=0)
                peers[-1].say(report._replace(fault=Fault(Grade.WORKER, failure)))
                _all(peers, report, Phase.STOPPING)
                _all(peers, report._replace(finished=0), Phase.ENDING)
                _all(peers, Report(Barrier(Stage.FINISHED), finished=0))
                after = _usage(pid)
                _all(peers, Report(Barrier(Stage.TOLD), finished=0))
                for peer in peers:
                    peer.close()
                if guardian.wait(60) != 42:
                    raise RuntimeError(f"node 0 exited {guardian.returncode}")
            finally:
                guardian.kill()
    return after[0] - before[0], after[1] - before[1]


def measure() -> list[Figure]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    few, many = _real(64), _real(256)
    (small_cpu, small_memory), (cpu, memory) = _simulated(512), _simulated(2048)
    return [
        Figure(
            "256 real agents / 64 (linear is 4)",
            many / few,
            None,
            detail=f"{many:.1f} s against {few:.1f} s",
        ),
        Figure(
            "node 0's CPU, 2,048 nodes / 512",
            cpu / small_cpu,
            None,
            detail=f"{cpu:.2f} s against {small_cpu:.2f} s",
        ),
        Figure(
            "node 0's added memory, 2,048 nodes / 512",
            memory / small_memory,
            None,
            detail=f"{memory:.1f} MB against {small_memory:.1f} MB",
        ),
    ]


if __name__ == "__main__":
    show(measure())
