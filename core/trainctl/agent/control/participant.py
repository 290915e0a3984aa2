"""A node's view of the whole run: what node 0 directs, or what it must decide when cut off."""

from __future__ import annotations

from typing import Callable

from ..logs.spool import Spool
from ..plan import Json, Plan
from ..process import diagnosis as failures
from ..process.children import Processes
from . import wire
from .coordinator import FENCE_GRACE, silence_allowed
from .link import Link
from .stops import Stops

_UNTOLD: Json = {
    "leader": None,
    "joined": False,
    "mark": 0,
    "turn": None,
    "rehearsed": False,
    "go": False,
    "stacks": False,
    "halt": False,
    "force": False,
    "ending": False,
    "cause": None,
    "verdict": None,
}


class Ending(Exception):
    """The run is ending, so this node should go on to `finalize`."""


class Crew:
    def __init__(
        self,
        plan: Plan,
        node: int,
        rejoin: bool,
        link: Link,
        stops: Stops,
        processes: Processes,
        spool: Spool,
    ) -> None:
        self._plan = plan
        self._node = node
        self._rejoin = rejoin
        self._stops = stops
        self._processes = processes
        self._spool = spool
        self.link = link
        self.directive = _UNTOLD
        self.alone = False
        self.cut_off = False
        self.on_attempt: Callable[[], None] = lambda: None
        self._attempt_seen: int | None = None
        processes.on_wake = self._refresh

    @property
    def stop(self) -> Json | None:
        """Reported before it is acted on: a node that ends with no word has succeeded."""
        self._report_stop()
        stop: Json | None = self.link.report["stop"]
        return stop

    @property
    def leaving(self) -> bool:
        """The scheduler will replace this node alone, and the others go on."""
        return bool(self.link.report["leaving"])

    @property
    def ending(self) -> bool:
        return bool(self.directive["ending"] or self.stop)

    @property
    def force(self) -> bool:
        """Also reported first, or a step that it cuts short would be blamed."""
        self._report_stop()
        return bool(self.directive["force"] or self.link.report["force"])

    @property
    def grace(self) -> float:
        return min(self._plan.grace, FENCE_GRACE) if self.cut_off else self._plan.grace

    def await_unless_ending(self, done: Callable[[], object], every: float = 1.0) -> None:
        self._processes.wait(lambda: self.ending or done(), every=every)
        if self.ending:
            raise Ending

    def barrier(self, mark: int) -> None:
        """Wait until every node has come this far."""
        self.link.update(mark=mark)
        if mark < wire.FINALIZE:
            self.await_unless_ending(lambda: self.directive["mark"] >= mark)
        else:
            self._processes.wait(lambda: self.directive["mark"] >= mark)

    def complain(self, trouble: Json) -> None:
        earlier = self.link.report["trouble"]
        if not earlier or earlier["grade"] != failures.FINAL:
            self.link.update(trouble={**trouble, "attempt": self._spool.attempt})

    def go_alone(self, cause: Json) -> None:
        """Play node 0's part for this node. A run never succeeds that way."""
        own = self.link.report["trouble"]
        known = self.directive["cause"] or (own if own and own["grade"] == failures.FINAL else None)
        if known and known["grade"] != failures.ECHO:
            cause = known
        verdict = failures.verdict(
            self._plan, cause, self._spool.attempt, self._spool.requeues, False
        )
        ended = {
            "halt": True,
            "ending": True,
            "mark": wire.TOLD,
            "cause": cause,
            "verdict": verdict,
        }
        self.directive = {**self.directive, **ended}
        self.alone = True

    def _refresh(self) -> None:
        self._report_stop()
        if self.alone:
            return
        news = self.link.directive
        if news and news is not self.directive:
            self._take(news)
        if not self.alone and not self.directive["verdict"]:
            self._check_leader()

    def _report_stop(self) -> None:
        force = self._stops.force  # Read first, so that it never goes out without its stop.
        stop = self._stops.stop
        if stop and stop != self.link.report["stop"]:
            replaceable = self._rejoin and self._spool.requeues < self._plan.requeues
            preempted = stop["failure"]["kind"] == "preempted"
            self.link.update(
                stop=stop, leaving=replaceable and preempted and not self.directive["ending"]
            )
        self.link.update(force=force)

    def _take(self, news: Json) -> None:
        old = self.directive
        replaced = old["joined"] and old["leader"] != news["leader"]
        if replaced and (old["ending"] or not self._rejoin):
            self.go_alone(failures.lost(0, "its agent was started again"))
            return
        self.directive = news
        if news["joined"] and news["attempt"] != self._attempt_seen:
            self._attempt_seen = self._spool.attempt = news["attempt"]
            self._spool.requeues = news["requeues"]
            # What a new node 0 would have to begin with.
            self.link.update(next=news["attempt"] + 1, requeues=news["requeues"] + 1, veteran=True)
            self.on_attempt()

    def _check_leader(self) -> None:
        plan, stop = self._plan, self.stop
        silence, closed = self.link.silence(), self.link.closed_for()
        named = stop["failure"]["node"] if stop and stop["failure"]["kind"] == "node_lost" else None
        if stop and self._node != 0 and named in (0, self._node):
            self.go_alone(stop)
        elif self.directive["leader"] is None:
            if stop and silence > 1:
                self.go_alone(stop)
            elif silence > plan.start_timeout:
                self.go_alone(self._never_reached())
        elif stop:
            if (closed or silence) > silence_allowed(plan, True, closed is not None):
                # A scheduler stops the other nodes when it loses one.
                echo = stop["failure"]["kind"] == "preempted" and not self.leaving
                self.go_alone(failures.lost(0, "it ended with no word") if echo else stop)
        else:
            self.cut_off = silence > plan.node_timeout
            patient = self._rejoin and not self.directive["ending"]
            if silence > plan.node_timeout + plan.start_timeout * patient:
                self.go_alone(
                    failures.lost(0, f"node {self._node} heard nothing for {silence:.0f}s")
                )

    def _never_reached(self) -> Json:
        return failures.trouble(
            failures.FINAL,
            "network",
            f"node {self._node} could not reach node 0 within {self._plan.start_timeout:g}s: "
            + self.link.error,
            node=self._node,
            advice="See whether node 0 started, and that TCP ports 20000-29999 are open between "
            "the nodes. `start_timeout` sets the wait.",
        )
