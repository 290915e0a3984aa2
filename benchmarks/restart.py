"""From a worker's crash until all four run again, against `torchrun --max-restarts`."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from common import Figure, free_port, medians, sandbox, show, timed

# A worker notes when it starts. In the first round one crashes, and the others end on TERM.
WORKER = """\
if [ -e "$TIMES/crash" ]; then echo "$EPOCHREALTIME" >> "$TIMES/again"; exec sleep 1; fi
touch "$TIMES/up$RANK"
if [ "$RANK" != 3 ]; then exec sleep 600; fi
until [ -e "$TIMES/up0" -a -e "$TIMES/up1" -a -e "$TIMES/up2" ]; do sleep 0.05; done
sleep 1.$RANDOM
echo "$EPOCHREALTIME" > "$TIMES/crash"
exit 1
"""
TORCHRUN = """\
node() {
  torchrun --nnodes=2 --nproc-per-node=2 --max-restarts=3 --rdzv-backend=c10d \\
    --rdzv-endpoint=127.0.0.1:$0 --local-addr=127.0.0.1 --no-python bash worker.sh
}
node & node && wait $!
"""


def measure() -> list[Figure]:
    with sandbox() as box:
        times = box.root / "times"
        box.env.update(TIMES=str(times), LC_ALL="C")
        box.write("worker.sh", WORKER)
        box.recipe(nodes=2, procs_per_node=2, restarts=3, run=["bash", "worker.sh"])

        def recovery(command: Sequence[str]) -> float:
            shutil.rmtree(times, ignore_errors=True)
            times.mkdir()
            timed(command, box)
            started = sorted(map(float, (times / "again").read_text().split()))
            return started[3] - float((times / "crash").read_text())

        theirs, ours = medians(
            lambda: recovery(["bash", "-c", TORCHRUN, str(free_port())]),
            lambda: recovery(["trainctl", "run"]),
            rounds=3,
        )
    detail = f"{ours:.3f} s against {theirs:.2f} s"
    return [Figure("restart / torchrun --max-restarts", ours / theirs, 0.25, detail=detail)]


if __name__ == "__main__":
    show(measure())
