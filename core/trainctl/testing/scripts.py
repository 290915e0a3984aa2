"""Scripts for a test's jobs, and ways to read what became of them."""

from __future__ import annotations

from trainctl.testing.harness import Harness
from trainctl.testing.sandboxes import eventually

# Longer than any test's patience, so that a run that waits for it fails the test.
FOREVER = "sleep 3600"
READY = 'touch "$SHARED/ready$RANK"'
AWAIT_GO = 'until [ -e "$SHARED/go" ]; do sleep 0.1; done'


def printed(stdout: str, rank: int) -> list[str]:
    prefix = f"[rank {rank}] "
    return [line[len(prefix) :] for line in stdout.split("\n") if line.startswith(prefix)]


def assert_nothing_left(harness: Harness, run_id: str) -> None:
    try:
        eventually(lambda: not harness.leftovers(run_id), "the run to be gone", timeout=45)
    except AssertionError:
        assert harness.leftovers(run_id) == []
