"""Two processes beside the agent, so that the job's own can outlive neither its death nor a freeze.

The guardian is the agent's parent. If one of the two is killed, the other ends the job's
processes. The watchdog does so if both are killed at once, and kills an agent that is frozen.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
import time
from typing import NoReturn

from .. import threads
from . import tree

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_EXIT_PATIENCE = 5.0
_BEAT = 0.6
"""Seconds. It must not fall in step with the watchdog's timeout."""

# It is bash, so that it costs a megabyte, and whatever picks out the agent's processes by name or
# group misses it. It counts seconds of its own, so a job that is suspended whole is left alone.
# It reads heartbeats, `done`, and +GROUP and -GROUP as process groups come and go. A `read` that
# times out may lose a byte or half a line, so any byte is a heartbeat, and a group is said twice.
_WATCHDOG = r"""
trap '' TERM INT HUP
agent=$1 guardian=$2 limit=$3 mark=$4 quiet=0 groups=()
while ((quiet < limit)); do
    word='' again=''
    if read -r -t 1 word again; then
        quiet=0
        if [[ $word == done ]]; then break; fi
        if [[ $word != "$again" ]]; then continue; fi
        if [[ $word == +[1-9]* ]]; then groups[word]=$((-word)); fi
        if [[ $word == -[1-9]* ]]; then unset "groups[$((-word))]"; fi
    elif (($? > 128 || BASH_VERSINFO < 4)); then
        if [[ $word ]]; then quiet=0; else ((quiet += 1)); fi
    else
        break
    fi
done
if ((quiet >= limit)) && kill -KILL "$agent" 2>/dev/null; then
    echo "trainctl: the agent was frozen for ${limit}s, and is killed" >&2
fi
exec 2>/dev/null
kill -CONT "$guardian"
kill -KILL -- "${groups[@]}"
if [[ $word == done ]]; then exit; fi
for _ in {1..600}; do
    found=$(grep -lz "^TRAINCTL_SCRATCH_DIR=.*/$mark/job$" /proc/[0-9]*/environ)
    if [[ ! $found ]]; then break; fi
    kill -KILL ${found//[^0-9$'\n']/}
    sleep 0.1
done
"""


def exit_code(status: int) -> int:
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def bash_path() -> str:
    """Found before a recipe's own PATH can hide it."""
    paths = (os.path.join(folder, "bash") for folder in os.get_exec_path())
    return next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), "/bin/bash")


class Guardian:
    """The agent's side of its guardian and its watchdog."""

    def __init__(self, lifeline: int, to_guardian: int, to_watchdog: int, beat: float) -> None:
        self._to_guardian = to_guardian
        self._to_watchdog = to_watchdog
        self._groups: set[int] = set()
        self._dying = threading.Lock()
        os.set_blocking(to_watchdog, False)
        threads.start(lambda: self._beat_until_orphaned(lifeline, beat))

    def track(self, group: int, *, alive: bool) -> None:
        """Process groups are how orphans are found where they cannot be adopted."""
        (self._groups.add if alive else self._groups.discard)(group)
        word = b"%+d" % (group if alive else -group)
        self._tell_watchdog(word + b" " + word)

    def check(self) -> None:
        """Never returns once the guardian is dead: what is killed then has not failed."""
        with self._dying:
            return

    def exit(self, code: int) -> NoReturn:
        """A thread that is stuck in the kernel may keep this process, so nobody waits for it."""
        self._tell_watchdog(b"done")
        with contextlib.suppress(OSError):
            os.write(self._to_guardian, bytes([code]))
        with self._dying:  # Or the lifeline's closing would read as the guardian's death.
            os.closerange(0, 1024)
            os._exit(code)

    def _tell_watchdog(self, word: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._to_watchdog, word + b"\n")

    def _beat_until_orphaned(self, lifeline: int, beat: float) -> None:
        while not select.select([lifeline], [], [], beat)[0]:
            self._tell_watchdog(b"beat")
        with self._dying:
            tree.kill_descendants(self._groups)
            os._exit(128 + signal.SIGKILL)


def block_stop_signals() -> None:
    """Until the agent is ready to handle them."""
    signal.pthread_sigmask(signal.SIG_SETMASK, STOP_SIGNALS)


def guard(frozen_after: float, mark: str) -> Guardian:
    """Fork, and return in the child alone. `mark` is the name of the agent's scratch folder."""
    # An ignored signal would stay ignored in the workers.
    for number in (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    tree.adopt_orphans()
    lifeline, held = os.pipe()
    from_agent, to_guardian = os.pipe()
    beats, to_watchdog = os.pipe()
    agent = os.fork()
    if agent:
        for descriptor in (lifeline, to_guardian, to_watchdog):
            os.close(descriptor)
        watchdog = _start_watchdog(beats, agent, frozen_after, mark)
        os._exit(_watch(agent, watchdog, from_agent))
    for descriptor in (held, from_agent, beats):
        os.close(descriptor)
    tree.adopt_orphans()
    return Guardian(lifeline, to_guardian, to_watchdog, min(_BEAT, frozen_after / 6))


def _start_watchdog(beats: int, agent: int, frozen_after: float, mark: str) -> int | None:
    words = [str(agent), str(os.getpid()), str(int(frozen_after) + 2), mark]
    try:
        return os.posix_spawn(
            bash_path(),
            ["watchdog", "--norc", "-c", _WATCHDOG, "watchdog", *words],
            {"PATH": os.environ.get("PATH", os.defpath)},
            file_actions=[(os.POSIX_SPAWN_DUP2, beats, 0)],
            setpgroup=0,
        )
    except OSError:  # With no bash the first step fails, and says so.
        return None
    finally:
        os.close(beats)


def _watch(agent: int, watchdog: int | None, from_agent: int) -> int:
    """The guardian's whole life. Gives the agent's exit code."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: tree.send(agent, received))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    codes: dict[int, int] = {}

    def reap() -> None:  # As PID 1 it also inherits the orphans of `trainctl exec`.
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in (agent, watchdog):
                    codes[ended[0]] = exit_code(ended[1])

    # The pipe stays open if the agent is killed while one of its threads is stuck in the kernel.
    while not select.select([from_agent], [], [], 5)[0] and agent not in codes:
        reap()
        if watchdog in codes and tree.is_zombie(agent):
            break
        if watchdog and watchdog not in codes:  # Frozen too, it would never end a frozen agent.
            tree.send(watchdog, signal.SIGCONT)
    os.set_blocking(from_agent, False)
    said = b""
    with contextlib.suppress(BlockingIOError):
        said = os.read(from_agent, 1)
    deadline, pause = time.monotonic() + _EXIT_PATIENCE, 0.0005
    while {agent, watchdog or agent} - codes.keys() and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
        reap()
    tree.kill_descendants()
    return said[0] if said else codes.get(agent, 128 + signal.SIGKILL)
