"""From a worker's death to the next optimizer step of a DDP program.

The peers are `torchrun --max-restarts` and NVIDIA's `ft_launcher`. All run the same two workers,
with the same Python, on one node.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from common import BIN, PEERS_BIN, Figure, free_port, medians, sandbox, show

from trainctl.testing import Sandbox, eventually

# Each rank notes its process id and the time after each step.
PROGRAM = """\
import os, time
import torch, torch.distributed as dist

torch.set_num_threads(1)
attempt, rank, world = (int(os.environ[name]) for name in
                        ("TORCHELASTIC_RESTART_COUNT", "RANK", "WORLD_SIZE"))
# A launcher's store outlives an attempt, and its old addresses would mislead the next.
store, _, _ = next(dist.rendezvous("env://"))
store = dist.PrefixStore(f"attempt{attempt}", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
layers = [torch.nn.Linear(128, 128) for _ in range(3)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
notes = open(f"{os.environ['TIMES']}/rank{rank}-attempt{attempt}", "w", buffering=1)
for step in range(10**9):
    optimizer.zero_grad()
    model(torch.randn(512, 128)).square().mean().backward()
    optimizer.step()
    print(os.getpid(), time.time(), file=notes)
    if step % int(os.environ.get("PRINT_EVERY", 100)) == 0:
        print("step", step, flush=True)
"""
WORKER = [str(BIN / "python"), "train.py"]
READY = "the successors are ready"


class Job:
    """The program under one launcher, while it runs."""

    def __init__(self, times: Path, log: Path) -> None:
        self._times = times
        self._log = log

    def steps(self, count: int, attempt: int = 0) -> list[tuple[int, float]]:
        """Rank 1's process id and the time at each of its steps, once it has made so many."""
        path = self._times / f"rank1-attempt{attempt}"

        def made() -> list[str] | None:
            lines = path.read_text().split("\n")[:-1] if path.exists() else []
            return lines if len(lines) >= count else None

        rows = map(str.split, eventually(made, f"{count} steps in {path}"))
        return [(int(pid), float(moment)) for pid, moment in rows]

    def await_successors(self) -> None:
        eventually(lambda: READY in self._log.read_text(), "the successors")

    def recovery(self) -> float:
        victim = self.steps(100)[0][0]
        died = time.time()
        os.kill(victim, signal.SIGKILL)
        return self.steps(1, attempt=1)[0][1] - died


@contextlib.contextmanager
def running(box: Sandbox, command: Sequence[str | Path]) -> Iterator[Job]:
    times, log = box.root / "times", box.root / "log"
    shutil.rmtree(times, ignore_errors=True)
    times.mkdir()
    env = {**box.env, "TIMES": str(times)}
    with log.open("w") as output:
        launcher = subprocess.Popen(command, cwd=box.project, env=env, stdout=output, stderr=output)
    try:
        yield Job(times, log)
    except AssertionError as error:
        raise RuntimeError(f"{command[0]}: {error}\n{log.read_text()[-3000:]}") from None
    finally:
        launcher.send_signal(signal.SIGINT)
        launcher.wait()


def peer(program: Path, *flags: str) -> list[str | Path]:
    place = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    shape = ["--nnodes=1", "--nproc-per-node=2", "--max-restarts=3", "--local-addr=127.0.0.1"]
    return [program, *place, *shape, *flags, "--no-python", *WORKER]


def successors_memory(times: Path) -> float:
    """The median, in MB, of what each successor shares with no other process."""
    sizes = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            variables = (process / "environ").read_bytes().split(b"\0")
            if {b"TIMES=" + bytes(times), b"TRAINCTL_ATTEMPT=1"} <= set(variables):
                rows = map(str.split, (process / "smaps_rollup").read_text().splitlines())
                sizes.append(sum(int(row[1]) for row in rows if row[0].startswith("Private_")))
    return statistics.median(sizes) * 1024 / 1e6


def measure() -> list[Figure]:
    with sandbox() as box:
        box.write("train.py", PROGRAM)
        box.recipe(procs_per_node=2, restarts=3, run=WORKER)
        cold = [str(BIN / "trainctl"), "run"]
        warm = [*cold, "--set", "warm_start=true"]
        memory = []

        def recovery(command: Sequence[str | Path]) -> float:
            with running(box, command) as job:
                if command is warm:
                    job.await_successors()
                    memory.append(successors_memory(box.root / "times"))
                return job.recovery()

        torchrun, nvidia, ours_cold, ours = medians(
            lambda: recovery(peer(BIN / "torchrun")),
            lambda: recovery(peer(PEERS_BIN / "ft_launcher", "--ignore-missing-fault-tol-cfg")),
            lambda: recovery(cold),
            lambda: recovery(warm),
            rounds=3,
        )

    def ratio(name: str, seconds: float, theirs: float, limit: float | None) -> Figure:
        return Figure(
            name, seconds / theirs, limit, detail=f"{seconds:.3g} s against {theirs:.3g} s"
        )

    return [
        ratio("warm restart / torchrun --max-restarts", ours, torchrun, 0.1),
        ratio("warm restart / ft_launcher", ours, nvidia, 1),
        ratio("cold restart / torchrun --max-restarts", ours_cold, torchrun, None),
        Figure("a successor's own memory", statistics.median(memory), None, unit="MB"),
    ]


if __name__ == "__main__":
    show(measure())
