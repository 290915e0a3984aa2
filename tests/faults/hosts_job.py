"""A stand-in for a trainer that runs until `go`, and fails as the test tells a node rank to."""

import os
import signal
import sys
import time
from pathlib import Path

shared = Path(os.environ["SHARED"])
attempt, rank = os.environ["TRAINCTL_ATTEMPT"], os.environ["TRAINCTL_NODE_RANK"]
assert Path("made-once").exists() and os.environ["RANK"] == rank
while True:
    with open(shared / "ticks", "a") as ticks:
        ticks.write(attempt + "\n")
    (shared / f"at-{attempt}-{rank}-of-{os.environ['WORLD_SIZE']}").touch()
    if (order := shared / f"fail-{attempt}-{rank}").exists():
        if not (words := order.read_text()):
            os.kill(os.getpid(), signal.SIGSEGV)
        sys.exit(words)
    if (shared / "go").exists():
        break
    time.sleep(0.2)
