"""Entering a live run: on all its nodes at once, or at a rank that waits at `breakpoint()`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from trainctl.agent.protocol.failures import CANNOT_RUN
from trainctl.agent.protocol.requests import DEBUG, Pause, Request
from trainctl.errors import TrainctlError, UsageError
from trainctl.runs.tracker import Tracker

_AT_ONCE = 32
_LONGEST_LINE = 1 << 16

Write = Callable[[int, bytes], None]
"""Takes 1 or 2, for the output or the errors, and a whole line."""


def exec_all(run: Tracker, command: Sequence[str], write: Write) -> list[int]:
    """Each node's exit code. Their lines come behind `[node N]`."""
    if not command:
        raise UsageError("a shell cannot be shared among nodes; give a command after `--`")
    run.require_running("exec")
    lock = threading.Lock()

    def on(node: int) -> int:
        def show(stream: int, line: bytes) -> None:
            with lock:
                write(stream, b"[node %d] %s\n" % (node, line.removesuffix(b"\n")))

        return _run_on(run, node, command, b"", show)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(on, range(run.info.members)))


def pauses_of(run: Tracker, role: str | None = None) -> Sequence[Pause]:
    run.check_roles([role] if role else ())
    run.require_running("debug")
    return [pause for pause in run.ask(Request("pauses")).pauses if role in (None, pause.role)]


def chosen_pause(run: Tracker, pauses: Sequence[Pause], rank: int | None) -> Pause:
    """By default, the lowest rank's."""
    if found := next((each for each in pauses if rank in (None, each.rank)), None):
        return found
    if pauses:
        ranks = ", ".join(str(each.rank) for each in pauses[:20])
        raise UsageError(f"rank {rank} does not wait at a breakpoint; these do: {ranks}")
    advice = "Its log says when one does."
    if not (run.record.description or {"debug": True}).get("debug"):
        advice = "Ranks wait only in a run that was started with `trainctl run --debug`."
    raise UsageError(f"no rank of run {run.info.id} waits at `breakpoint()`. {advice}")


def attach(run: Tracker, pause: Pause, *, tty: bool) -> int:
    """On this process's standard streams."""
    return run.exec([DEBUG, str(pause.pid)], pause.node, tty)


def release(run: Tracker, pauses: Sequence[Pause]) -> None:
    def go_on(pause: Pause) -> int:
        return _run_on(run, pause.node, [DEBUG, str(pause.pid)], b"continue\n", lambda *_: None)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(go_on, pauses))


def _run_on(run: Tracker, node: int, command: Sequence[str], given: bytes, write: Write) -> int:
    (stdin, feed), output, errors = os.pipe(), os.pipe(), os.pipe()
    with open(feed, "wb") as file:
        file.write(given)

    def pass_on(stream: int, descriptor: int) -> None:
        with open(descriptor, "rb") as lines:
            while line := lines.readline(_LONGEST_LINE):
                write(stream, line)

    readers = [
        threading.Thread(target=pass_on, args=(stream, pipe[0]), daemon=True)
        for stream, pipe in ((1, output), (2, errors))
    ]
    for reader in readers:
        reader.start()
    try:
        return run.exec_on(command, node, (stdin, output[1], errors[1]))
    except TrainctlError as error:  # One node that is gone must not hide the others' answers.
        write(2, str(error).encode(errors="replace"))
        return CANNOT_RUN
    finally:
        for descriptor in (stdin, output[1], errors[1]):
            os.close(descriptor)
        for reader in readers:
            reader.join()
