"""A member of a hold, which is to its guests what a scheduler is to any other run."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import sys
import time
from typing import Any

from .. import threads
from ..arguments import RunArguments
from ..control import transfers
from ..control.participant import Ending, Participant
from ..files.blobs import Blobs
from ..files.exec_context import guests_work
from ..files.memo import Memo
from ..logs.secrets import Masker
from ..logs.spool import Spool
from ..process.node import Node
from ..process.tree import kill_those_with
from ..protocol import failures
from ..protocol.control import Guest, Hold
from ..protocol.events import Event, Held
from ..protocol.failures import Fault, Grade
from ..protocol.plan import parse_plan, read_plan_text
from ..protocol.stops import KILL, StopWord, stopped
from ..protocol.verdicts import Verdict, verdict_on
from ..workers.hook import channel

_FORCE_PATIENCE = 15.0


class _Standby:
    """A guest's agent, from before there is a guest. tenant.py is its end of the socket."""

    def __init__(self, node: Node, command: list[str], bequest: object) -> None:
        self._socket, theirs = socket.socketpair()
        env = {name: text for name, text in os.environ.items() if name not in node.plan.secrets}
        with theirs:
            words = [*command, "--keeper", str(theirs.fileno())]
            self.child = node.processes.start(words, env, os.getcwd(), None, [theirs.fileno()])
        self._bequest: tuple[Any, ...] | None = None
        self._reader = threads.start(self._read)
        self.send(bequest)

    def send(self, *message: object) -> None:
        channel.send(self._socket.fileno(), *message)

    def bequest(self) -> object:
        """What it has left for the next, now that it has gone."""
        self._reader.join(1)
        self._socket.close()
        return self._bequest and self._bequest[0]

    def _read(self) -> None:
        self._bequest = channel.receive(self._socket.fileno())


class Keeper:
    """It starts each guest's agent, passes on orders to stop, and ends whatever is left."""

    def __init__(
        self, args: RunArguments, node: Node, run: Participant, spool: Spool, blobs: Blobs
    ) -> None:
        self._args = args
        self._node = node
        self._run = run
        self._spool = spool
        self._blobs = blobs
        # One folder for all guests, since `setup` steps build its path into what they install.
        self._folder = os.path.join(
            guests_work(args.work), f"{int(time.time() * 1000)}-{args.node}"
        )
        self._stop_file = os.path.join(node.scratch, "guest-stop")
        self._verdict_file = os.path.join(node.scratch, "guest-verdict")
        self._mark = f"scratch-{os.urandom(6).hex()}"
        self._standby = self._stand_by(None)

    def keep(self) -> None:
        """Until the hold is over."""
        run = self._run
        try:
            self._tell()
            while True:
                run.await_unless_ending(lambda: self._hold.over or self._newcomer())
                if not (guest := self._newcomer()):
                    return
                is_lost = self._node.index < guest.nodes and not self._host(guest)
                run.say(run.report._replace(hosted=guest.run, lost_guest=is_lost))
        finally:
            self._node.processes.stop((), signal.SIGKILL, 0)
            self._clean_up()

    @property
    def _hold(self) -> Hold:
        assert self._run.directive.hold
        return self._run.directive.hold

    def _newcomer(self) -> Guest | None:
        guest = self._hold.guest
        return guest if guest and guest.run != self._run.report.hosted else None

    def _stand_by(self, bequest: object) -> _Standby:
        args, node = self._args, self._node
        flags = {
            "node": args.node,
            "leader": args.leader,
            "host": args.host,
            "secrets": args.secrets,
            "work": guests_work(args.work),
            "blobs": self._blobs.folders[-1],
            "scratch": os.path.join(self._folder, self._mark),
            "stop-file": self._stop_file,
            "verdict-file": self._verdict_file,
            "frozen-after": node.plan.node_timeout,
        }
        command = [sys.executable, "-I", "-S", "-X", "utf8", os.path.abspath(sys.argv[0]), "guest"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        return _Standby(node, command + ["--loopback"] * args.loopback, bequest)

    def _host(self, guest: Guest) -> bool:
        """Whether its agent here came to a verdict together with the others."""
        processes, trouble = self._node.processes, ""
        spool = f"{self._spool.folder}-{guest.run}"
        self._tell(guest.run)
        try:
            plan, sealed = self._obtain(guest)
            if self._standby.child.code is not None:
                processes.stop((), signal.SIGKILL, 0)
                self._standby = self._stand_by(None)
            self._order("")
            self._standby.send(plan, sealed, spool, self._hold.next_run)
            self._watch()
        except (OSError, Ending) as error:
            trouble = str(error)
        processes.stop((), signal.SIGKILL, 0)
        scratch = os.path.join(self._folder, self._mark, "job")
        kill_those_with("TRAINCTL_SCRATCH_DIR", scratch)  # What `exec` has started.
        event = self._take_verdict() or self._give_verdict(spool, trouble)
        for name in (guest.plan, guest.secrets):
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._blobs.folders[-1], name))
        self._tell(guest.run, event)
        bequest = self._standby.bequest()
        if not self._run.ending:
            self._standby = self._stand_by(bequest)
        return isinstance(event.body, Verdict) and event.body.agreed

    def _obtain(self, guest: Guest) -> tuple[str, str]:
        """Gives the paths of its Plan and its secrets. Its packs are all put in one folder."""
        folder = self._blobs.folders[-1]

        def obtain(digest: str) -> str:
            found = transfers.obtain(self._run, self._blobs, digest, folder)
            if found != (own := os.path.join(folder, digest)) and not os.path.lexists(own):
                os.makedirs(folder, exist_ok=True)
                os.symlink(found, own)
            return found

        plan, sealed = obtain(guest.plan), obtain(guest.secrets)
        for digest in parse_plan(read_plan_text(plan)).packs or ():
            obtain(digest)
        return plan, sealed

    def _watch(self) -> None:
        run, processes = self._run, self._node.processes
        given, stopped_at, forced_at = "", None, None

        def has_ended() -> bool:
            nonlocal given, stopped_at, forced_at
            now, guest = processes.clock.now(), self._hold.guest
            if run.ending:
                stopped_at = stopped_at or now
            is_overdue = stopped_at is not None and now > stopped_at + run.grace
            if run.force or is_overdue or (guest and guest.force):
                forced_at = forced_at or now
            if first := given.partition("\n")[0] or self._stop_word():
                order = f"{first}\n{KILL if forced_at else ''}\n"
                if order != given:
                    self._order(given := order)
            is_stuck = forced_at is not None and now > forced_at + _FORCE_PATIENCE
            return is_stuck or self._standby.child.code is not None

        processes.wait(has_ended, every=0.5)

    def _stop_word(self) -> str:
        """The guest's own order to stop, or else what the hold's end means for it."""
        run, guest = self._run, self._hold.guest
        if guest and guest.stop:
            return guest.stop
        if not (cause := run.directive.cause or run.stop):
            return ""
        if cause.grade is Grade.CANCEL:
            return StopWord.CANCELLED.value
        kind, node = cause.failure.kind, cause.failure.node
        if kind == "node_lost" and guest and node is not None and node < guest.nodes:
            return f"{StopWord.NODE_LOST.value} {node}"
        return StopWord.TIME_LIMIT.value if kind == "time_limit" else StopWord.PREEMPTED.value

    def _order(self, text: str) -> None:
        with contextlib.suppress(OSError), open(self._stop_file, "w") as file:
            file.write(text)

    def _take_verdict(self) -> Event | None:
        with contextlib.suppress(OSError), open(self._verdict_file, "rb") as file:
            os.unlink(self._verdict_file)
            return Event.from_line(file.read())
        return None

    def _give_verdict(self, folder: str, trouble: str) -> Event:
        """In the place of an agent that was killed, or could not start."""
        node = self._node
        fault: Fault = failures.lost(node.index, trouble or "its agent was killed, or froze")
        evidence = node.processes.pump.flush(self._standby.child.stream)[-2000:]
        fault = fault.with_failure(fault.failure._replace(host=self._args.host, evidence=evidence))
        if self._stop_word() == StopWord.CANCELLED.value:
            fault = stopped(StopWord.CANCELLED, None, node.plan.signal_number)
        with contextlib.closing(Spool(folder, node.index, Masker({}), None)) as spool:
            return spool.event(verdict_on(fault, 0, 0, allowed=0))

    def _tell(self, guest: str | None = None, verdict: Event | None = None) -> None:
        """The hold's log keeps each guest's result, for when nothing else of it is left."""
        plan, past = self._node.plan, self._run.link.past
        if self._node.index == 0:
            until = (past.allocated or 0) + (plan.time_limit or 0)
            idle_until = None if guest and not verdict else time.time() + (plan.idle or 0)
            self._spool.event(
                Held(until, idle_until, guest, verdict.to_json() if verdict else None)
            )

    def _clean_up(self) -> None:
        shutil.rmtree(os.path.join(self._folder, self._mark), ignore_errors=True)
        with contextlib.suppress(OSError):
            Memo(os.path.join(self._folder, "code")).remove()
            os.rmdir(self._folder)
            os.rmdir(os.path.dirname(self._folder))
