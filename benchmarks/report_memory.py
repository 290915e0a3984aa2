"""The memory that `report` needs for 1 GB of log, in the shapes that trainers write.

An argument gives another size, in MB.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from common import Figure, sandbox, show

from trainctl.agent.protocol.events import stamp

Lines = Callable[[int, int], Iterator[tuple[int, str]]]
"""Given a step and a node, the ranks that print and their lines."""


def _megatron(step: int, node: int) -> Iterator[tuple[int, str]]:
    """A long run, in which only the last rank prints."""
    yield (
        7,
        f" [2026-03-01 09:00:00] iteration {step:8d}/ 5000000 | "
        f"consumed samples: {step * 1024:12d} | "
        f"elapsed time per iteration (ms): {990 + step % 21:.1f} | learning rate: 1.507E-05 | "
        f"global batch size:  1024 | lm loss: {2 + 9 / step**0.3:.6E} | loss scale: 1.0 | grad "
        "norm: 0.811 | number of skipped iterations:   0 | number of nan iterations:   0 |",
    )


def _trainer(step: int, node: int) -> Iterator[tuple[int, str]]:
    """Hugging Face's Trainer, whose bar makes many short lines."""
    bar = f"{step // 200_000:3}%|██▌       | {step}/20000000 [1:00:01<9:00:01,  1.00s/it]"
    yield 0, bar
    if step % 10 == 0:
        yield 0, f"{{'loss': '{2 + 9 / step**0.3:.4g}', 'grad_norm': '1.145', 'epoch': '0.25'}}"
        yield 0, bar


def _torchtitan(step: int, node: int) -> Iterator[tuple[int, str]]:
    """A wide run, in which every rank prints."""
    line = (
        f"[titan] 2026-03-01 09:00:00,123 - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss: "
        f"{2 + 9 / step**0.3:7.4f}  \x1b[36mmemory: 61.03GiB(77.12%)  \x1b[34mtps: 6,012\x1b[39m"
    )
    return ((8 * node + local, line) for local in range(8))


def _write(path: Path, lines: Lines, node: int, size: int) -> None:
    """A step a second, from now on."""
    began, step = time.time(), 0
    with open(path, "ab") as file:
        while size > 0:
            step += 1
            when = stamp(began + step + node / 2000).decode()
            text = "".join(f"{when}[rank {rank}] {line}\n" for rank, line in lines(step, node))
            size -= file.write(text.encode())


def _peak(name: str, lines: Lines, nodes: int, size: int) -> Figure:
    with sandbox() as box:
        box.recipe(run="true")
        box.cli("run", code=0)
        (log,) = box.state.glob("**/spool/node0-*-attempt0.log")
        for node in range(nodes):
            path = log.with_name(log.name.replace("node0", f"node{node}"))
            _write(path, lines, node, size // nodes)
        start, client = time.perf_counter(), box.start("report", "--json")
        _, _, usage = os.wait4(client.pid, 0)
        seconds = time.perf_counter() - start
        output, errors = client.communicate()
        if not output or json.loads(output)["goodput"] is None:
            raise RuntimeError(f"the report found no steps: {output} {errors}")
    title = f"report's memory, {size / 1e9:g} GB of {name}"
    return Figure(title, usage.ru_maxrss * 1024 / 1e6, 150, "MB", f"{seconds:.0f} s")


def measure(size: int = 10**9) -> list[Figure]:
    return [
        _peak("Megatron", _megatron, 1, size),
        _peak("Trainer's bar", _trainer, 1, size),
        _peak("torchtitan, 512 nodes", _torchtitan, 512, size),
    ]


if __name__ == "__main__":
    show(measure(*(int(megabytes) * 10**6 for megabytes in sys.argv[1:])))
