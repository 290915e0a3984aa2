"""Starts the agent where the controller counts no restarts, or restarts whatever fails.

Usage: restarts.py FOLDER REQUEUES AGENT ARGS...
"""

from __future__ import annotations

import contextlib
import glob
import importlib
import os
import sys

ASKS_FOR_REQUEUE = ("preempted", "node_lost")
LONGEST_MESSAGE = 4000


def earlier_outcome(path: str) -> str | None:
    """The word that the agent of an earlier container of this pod left, unless it was killed."""
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return file.read().strip() or None
    return None


def last_words(work: str) -> bytes:
    """The end of that agent's events. Kubernetes keeps only the latest container's message."""
    lines: list[bytes] = []
    for path in sorted(glob.glob(os.path.join(work, "spool", "*.events")))[-1:]:
        with open(path, "rb") as file:
            lines = file.readlines()[-5:]
    while len(lines) > 1 and sum(map(len, lines)) > LONGEST_MESSAGE:
        del lines[0]
    return b"".join(lines)


def count_start(folder: str, node: str) -> int:
    """Leave a mark, and say how many this node had left before."""
    count = 0
    while os.path.exists(mark := os.path.join(folder, f"node{node}.{count}")):
        count += 1
    with contextlib.suppress(OSError):  # the agent will say what is wrong with the folder
        os.makedirs(folder, exist_ok=True)
        open(mark, "w").close()
    return count


def share_output_root(marks: str, agent: str) -> None:
    """As the agent would, were the marks not written before it starts."""
    output_dir, _, rest = marks.rpartition("/artifacts/")
    root, own = os.path.split(output_dir)
    if rest.startswith(f"{own}/") and own and not os.path.isdir(root):
        sys.path.insert(0, agent)
        with contextlib.suppress(ImportError):  # A manifest for reading has no agent.
            importlib.import_module("trainctl_agent.files.shared_folders").make_shared_folder(root)


def main(folder: str, requeues: str, *agent: str) -> int:
    def argument(flag: str) -> str:
        return agent[agent.index(flag) + 1]

    share_output_root(folder, agent[0])
    starts = count_start(folder, argument("--node"))
    outcome = earlier_outcome(argument("--outcome-file"))
    if outcome and outcome not in ASKS_FOR_REQUEUE:
        message = last_words(argument("--work"))
    elif starts > int(requeues):
        times = int(requeues) + 1
        message = f"this node was lost {times} times, and requeues is {requeues}".encode()
    else:
        python = [sys.executable, "-I", "-S", "-X", "utf8"]
        os.execv(sys.executable, [*python, *agent, "--requeue", str(starts)])
    with open(argument("--verdict-file"), "wb") as file:
        file.write(message)
    return 0 if outcome == "succeeded" else 125


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
