"""A two-node gloo all-reduce, against starting its two processes by hand."""

from __future__ import annotations

from common import Figure, free_port, medians, sandbox, show, timed

PROGRAM = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
dist.destroy_process_group()
"""
BY_HAND = """\
export MASTER_ADDR=127.0.0.1 MASTER_PORT=$0 WORLD_SIZE=2 GLOO_SOCKET_IFNAME=lo
RANK=0 python t.py & RANK=1 python t.py && wait $!
"""


def measure() -> list[Figure]:
    with sandbox() as box:
        box.write("t.py", PROGRAM)
        box.recipe(nodes=2, run=["python", "t.py"])
        by_hand, ours = medians(
            lambda: timed(["bash", "-c", BY_HAND, str(free_port())], box),
            lambda: timed(["trainctl", "run"], box),
            rounds=25,
        )
    detail = f"{ours:.2f} s against {by_hand:.2f} s"
    return [Figure("local all-reduce / two processes by hand", ours / by_hand, 1.15, detail=detail)]


if __name__ == "__main__":
    show(measure())
