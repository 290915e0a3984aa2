"""Runs on each node, in the job's Python (3.8+): are the extracted graphs in the cache?

The exit code of neuron_parallel_compile does not say. It is 0 when a graph was locked or a compile
process died, and it has been known to count errors for graphs that did compile.
"""

from __future__ import annotations

import importlib
import os
import sys
import time
from pathlib import Path

NAMED = 5
LONGEST_PAUSE = 10


def files_beside(graph: str) -> dict[str, float]:
    """The names in a graph's folder of the cache, and when each was written."""
    folder = os.path.dirname(graph)
    if folder.startswith("s3://"):
        bucket, _, prefix = folder[len("s3://") :].partition("/")
        client = importlib.import_module("boto3").client("s3")  # Neuron's cache needs it too.
        listed = client.list_objects_v2(Bucket=bucket, Prefix=prefix + "/").get("Contents", [])
        return {os.path.basename(item["Key"]): item["LastModified"].timestamp() for item in listed}
    try:
        return {entry.name: entry.stat().st_mtime for entry in os.scandir(folder)}
    except FileNotFoundError:
        # Either the folder is missing, or a lock went between the listing and its stat.
        return files_beside(graph) if os.path.isdir(folder) else {}


def await_graph(graph: str, lock_timeout: float) -> str:
    """Give `done`, `failed`, `stale` or `missing`, waiting while another job may be compiling."""
    lock, pause, began = os.path.basename(graph) + ".lock", 0.0, time.time()
    while True:
        files = files_beside(graph)
        if "model.done" in files:
            return "done"
        if lock not in files:
            return "failed" if "model.log" in files else "missing"
        age = time.time() - min(files[lock], began)  # The storage's clock may be ahead.
        if age > lock_timeout:
            return "stale"
        if not pause:
            print(
                f"waiting for {graph}.lock: another job is compiling that graph, or was killed "
                f"doing so. The lock counts as stale in {(lock_timeout - age) / 60:.0f} minutes."
            )
        pause = min(pause + 0.5, LONGEST_PAUSE)
        time.sleep(pause)


def report(heading: str, paths: list[str]) -> None:
    for path in paths[:NAMED]:
        print(f"  {path}")
    print(heading + (f" (the first {NAMED} are above)" if len(paths) > NAMED else ""))


def show_log(path: str) -> None:
    if os.path.isfile(path):
        print(*Path(path).read_text(errors="replace").splitlines()[-10:], sep="\n")


def main(state: str, lock_timeout: str, mode: str) -> int:
    graphs = Path(state, "graphs").read_text().splitlines()
    patience = float(lock_timeout)
    if Path(state, "died").exists():
        print("a compile process died, perhaps for want of memory: try a lower precompile_jobs")
        patience = -1  # The locks are its own, so waiting would only hold the nodes.
    found: dict[str, list[str]] = {"done": [], "failed": [], "stale": [], "missing": []}
    for graph in graphs:
        found[await_graph(graph, patience)].append(graph)
    logs = [os.path.dirname(graph) + "/model.log" for graph in found["failed"]]
    locks = [graph + ".lock" for graph in found["stale"]]
    if missing := found["missing"]:
        outcome = "" if mode == "only" else "; training will compile them, one at a time"
        report(f"{len(missing)} of {len(graphs)} graphs were left uncompiled{outcome}", missing)
    if logs:
        show_log(logs[0])
        report(f"{len(logs)} of {len(graphs)} graphs failed to compile, now or earlier", logs)
    if locks:
        report(
            f"{len(locks)} of {len(graphs)} graphs have a stale lock in the compile cache", locks
        )
    if logs or locks or (missing and mode == "only"):
        return 1
    print(f"{len(found['done'])} of this node's {len(graphs)} graphs are in the cache")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
