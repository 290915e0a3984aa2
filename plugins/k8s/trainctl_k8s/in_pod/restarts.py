"""Starts the agent where the controller counts no restarts, or restarts whatever fails.

Usage: restarts.py FOLDER REQUEUES AGENT ARGS...
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import sys


def final_verdict(work: str) -> bytes | None:
    """The failure with which an earlier container of this pod ended the run for good."""
    for path in glob.glob(os.path.join(work, "spool", "*.events")):
        with open(path, "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    event = json.loads(line.partition(b"[event] ")[2])
                    if event["type"] == "verdict" and not event["requeue"]:
                        return line
    return None


def count_start(folder: str, node: str) -> int:
    """Leave a mark, and say how many this node had left before."""
    count = 0
    while os.path.exists(mark := os.path.join(folder, f"node{node}.{count}")):
        count += 1
    with contextlib.suppress(OSError):  # the agent will say what is wrong with the folder
        os.makedirs(folder, exist_ok=True)
        open(mark, "w").close()
    return count


def main(folder: str, requeues: str, *agent: str) -> int:
    def argument(flag: str) -> str:
        return agent[agent.index(flag) + 1]

    starts = count_start(folder, argument("--node"))
    ending = final_verdict(argument("--work"))
    if not ending and starts <= int(requeues):
        python = [sys.executable, "-I", "-S", "-X", "utf8"]
        os.execv(sys.executable, [*python, *agent, "--requeue", str(starts)])
    spent = f"this node was lost {int(requeues) + 1} times, and requeues is {requeues}"
    with open(argument("--verdict-file"), "wb") as file:
        file.write(ending or spent.encode())
    return 125


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
