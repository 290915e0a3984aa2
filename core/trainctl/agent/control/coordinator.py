"""Node 0's decisions for the whole run. It does no I/O, and is told the time."""

from __future__ import annotations

import collections
import re
from typing import Callable

from ..plan import Json, Plan
from ..process import diagnosis as failures
from ..process.diagnosis import ECHO, FINAL, STOP, WORKER
from . import hangs, wire

ECHO_WAIT = 5.0
"""How long the real cause has to show itself before the workers are signalled."""
FENCE_GRACE = 5.0
"""The most that a cut-off node gives its workers, since another node may take its place."""
_STACKS_WAIT = 15.0
_EARLY = 120.0


def silence_allowed(plan: Plan, stopping: bool, closed: bool) -> float:
    """A job that is being stopped cannot spend its grace waiting for a dead node."""
    if not stopping:
        return plan.node_timeout
    return min(plan.node_timeout, 3.0 if closed else 4 * plan.heartbeat)


class _Member:
    def __init__(self, session: str, report: Json, now: float) -> None:
        self.session = session
        self.report = report
        self.heard = now
        self.closed: float | None = None


class Coordinator:
    def __init__(
        self, plan: Plan, generation: int, rejoin: bool, pick_port: Callable[[int], int]
    ) -> None:
        self._plan = plan
        self._generation = generation
        self._rejoin = rejoin
        self._pick_port = pick_port
        self._members: dict[int, _Member] = {}
        self._marks: collections.Counter[int] = collections.Counter()
        self._ready: set[int] = set()
        self._busy: set[int] = set()
        self._turns: dict[int, int] = {}
        self._vacant: dict[int, float] = {}
        self._last_heard: dict[int, float] = {}
        self._replaced: set[str] = set()
        self._joined_at: float | None = None
        self._attempt = self._requeues = self._port = 0
        self._go = self._halt = self._ending = self._finalizing = False
        self._force = self._rehearsed = False
        self._began = self._last_output = self._cause_at = 0.0
        self._stacks_asked: float | None = None
        self._cause: Json | None = None
        self._stop: Json | None = None
        self._upset: Json | None = None
        self._restarted_for: Json | None = None
        self._early_error: str | None = None
        self._verdict: Json | None = None

    def directive(self) -> Json:
        whole = self._ending or (self._joined_at is not None and not self._vacant)
        return {
            "joined": self._joined_at is not None,
            "mark": min(self._marks, default=0) if whole else 0,
            "attempt": self._attempt,
            "requeues": self._requeues,
            "restarted_for": self._restarted_for,
            "rehearsed": self._rehearsed,
            "go": self._go,
            "port": self._port,
            "stacks": self._stacks_asked is not None,
            "halt": self._halt or self._ending,
            "force": self._force,
            "ending": self._ending,
            "cause": self._cause if self._ending else None,
            "verdict": self._verdict,
        }

    def turn(self) -> tuple[int, int] | None:
        """The node that may install now, and the mark at which it asked."""
        return next(iter(self._turns.items()), None)

    def admit(self, node: int, session: str, generation: int, report: Json, now: float) -> bool:
        """Whether this process may be that node now. One that is refused tries again."""
        old = self._members.get(node)
        if old and old.session == session:
            self.receive(node, report, now)
            return True
        if not 0 <= node < self._plan.nodes or session in self._replaced:
            return False
        if (generation != self._generation and not self._rejoin) or (
            self._ending and self._finalizing
        ):
            return False
        # Until a silent process has stopped its own workers, a new one could overlap with them.
        heard = self._last_heard.get(node) if not old else None if old.closed else old.heard
        fence = self._plan.node_timeout + FENCE_GRACE + 2 * self._plan.heartbeat
        if heard is not None and now < heard + fence:
            return False
        if old:
            self._replaced.add(old.session)
            self._lose(node, failures.lost(node, "its agent was started again"), now, replaced=True)
        self._vacant.pop(node, None)
        self._last_heard.pop(node, None)
        self._members[node] = _Member(session, wire.FIRST_REPORT, now)
        self._marks[0] += 1
        self.receive(node, report, now)
        return True

    def receive(self, node: int, report: Json | None, now: float) -> None:
        """Take a report, or with None a heartbeat."""
        member = self._members[node]
        if now - member.heard > 3 * self._plan.heartbeat:
            self._last_output = now  # Workers that waited for the network have not hung.
        member.heard, member.closed = now, None
        if report is None:
            return
        old, member.report = member.report, report
        self._count(old["mark"], -1)
        self._count(report["mark"], 1)
        (self._ready.add if report["ready"] and not report["leaving"] else self._ready.discard)(
            node
        )
        if report["turn"] != self._turns.get(node):
            self._turns.pop(node, None)
            if report["turn"] is not None:
                self._turns[node] = report["turn"]
        if report["output"] != old["output"]:
            self._last_output = now
        self._force |= report["force"]
        self._rehearsed |= report["rehearsal"] == "done"
        if self._finalizing and not report["leaving"]:
            # A stop may come in one report with the step that it cut short.
            self._stop = self._stop or report["stop"]
        if report["trouble"] and report["trouble"] != old["trouble"]:
            self._take_trouble(report["trouble"], now)
        if report["stop"] and (report["stop"], report["leaving"]) != (old["stop"], old["leaving"]):
            self._take_stop(node, report, now)
        if report["finished"] >= self._attempt:
            self._busy.discard(node)
        self._advance(now)

    def knows(self, node: int, session: str) -> bool:
        return node in self._members and self._members[node].session == session

    def disconnect(self, node: int, now: float) -> None:
        member = self._members[node]
        member.closed = now or 1e-9
        if member.report["leaving"]:
            self._remove(node)
            self._advance(now)

    def tick(self, now: float) -> None:
        plan = self._plan
        for node, member in list(self._members.items()):
            allowed = silence_allowed(plan, bool(self._stop or self._verdict), bool(member.closed))
            since = member.closed if member.closed and self._stop else member.heard
            if now - since > allowed and member.report["mark"] < wire.TOLD:
                if not member.closed:
                    self._last_heard[node] = member.heard
                self._lose(node, failures.lost(node, f"silent for {now - member.heard:.0f}s"), now)
        if not self._ending:
            self._check_deadlines(now)
        self._advance(now)

    def _check_deadlines(self, now: float) -> None:
        plan = self._plan
        waiting_since = 0.0 if self._joined_at is None else min(self._vacant.values(), default=now)
        missing = [node for node in range(plan.nodes) if node not in self._members]
        if missing and now - waiting_since > plan.start_timeout:
            self._end(_never_joined(missing, plan.start_timeout), now)
        elif (
            self._joined_at is not None
            and plan.time_limit
            and now > self._joined_at + plan.time_limit
        ):
            self._stop = self._stop or failures.stopped(plan, "time_limit", None)
            self._end(self._stop, now)
        elif self._go and not self._halt:
            if self._cause:
                self._halt = now > self._cause_at + ECHO_WAIT
            elif plan.hang_timeout:
                self._check_hang(plan.hang_timeout, now)

    def _check_hang(self, timeout: float, now: float) -> None:
        beat = self._plan.heartbeat
        if self._stacks_asked is None:
            silent = any(now - member.heard > 3 * beat for member in self._members.values())
            if now > self._last_output + timeout + beat and not silent:
                self._stacks_asked = now
            return
        reports = (member.report["stacks"] for member in self._members.values())
        answers = [stacks for stacks in reports if stacks and stacks["attempt"] == self._attempt]
        if len(answers) == len(self._members) or now > self._stacks_asked + _STACKS_WAIT:
            groups = [group for answer in answers for group in answer["groups"]]
            self._blame(hangs.explain(groups, timeout, 128 + self._plan.signal_number), now)
            self._halt = True

    def _take_trouble(self, trouble: Json, now: float) -> None:
        if trouble["grade"] == FINAL:
            self._end(self._stop if self._finalizing and self._stop else trouble, now)
        elif self._go and trouble["attempt"] == self._attempt:
            if trouble["grade"] == STOP:  # It lost touch for too long, and stopped its workers.
                self._replace_within_budget(trouble, now)
                return
            self._blame(trouble, now)
            self._halt |= trouble["grade"] == WORKER

    def _take_stop(self, node: int, report: Json, now: float) -> None:
        stop, named = report["stop"], report["stop"]["failure"]["node"]
        if report["leaving"]:
            if not self._finalizing:
                self._replace_within_budget(stop, now)
            self._vacant[node] = now
            return
        self._stop = self._stop or stop
        if stop["failure"]["kind"] == "node_lost" and named in self._members and named != 0:
            self._lose(named, stop, now)
        if not self._finalizing:
            self._end(stop, now)

    def _lose(self, node: int, loss: Json, now: float, replaced: bool = False) -> None:
        member = self._members[node]
        self._remove(node)
        if (
            self._verdict
            or member.report["leaving"]
            or (self._joined_at is None and not self._stop)
        ):
            return
        if self._is_echo_of_losing(node, member):
            self._cause = None
        if (self._rejoin or replaced) and not self._stop:
            self._replace_within_budget(loss, now)
            self._vacant[node] = now
        else:
            self._end(loss, now)

    def _is_echo_of_losing(self, node: int, member: _Member) -> bool:
        if not self._cause or self._cause["grade"] == FINAL:
            return False
        failure = self._cause["failure"]
        if failure["node"] == node:  # Whatever killed the agent got to a worker first.
            unfinished = member.report["finished"] < self._attempt
            return bool(unfinished and (failure["kind"], failure["exit_code"]) == ("signal", 137))
        return failure["node"] is not None and member.heard <= self._cause_at

    def _remove(self, node: int) -> None:
        self._count(self._members.pop(node).report["mark"], -1)
        self._ready.discard(node)
        self._busy.discard(node)
        self._turns.pop(node, None)

    def _replace_within_budget(self, loss: Json, now: float) -> None:
        """Go on to a new attempt, with whichever process takes the node's place."""
        counted = bool(self._upset or self._vacant)
        doomed = self._cause and self._cause["grade"] == WORKER and not self._may_restart()
        # A new node cannot rehearse alone.
        rehearsing = any(m.report["rehearsal"] == "running" for m in self._members.values())
        spent = not counted and self._requeues >= self._plan.requeues
        if self._ending or doomed or rehearsing or spent:
            self._end(loss, now)
        elif not counted:
            self._upset, self._halt = loss, True

    def _blame(self, trouble: Json, now: float) -> None:
        """The earliest failure stands, unless it is an echo or was going to be mended."""
        cause = self._cause
        if self._verdict or (cause and trouble["grade"] == ECHO):
            return
        mendable = trouble["grade"] in (FINAL, STOP) and not self._ending and self._may_restart()
        if not cause or (cause["grade"] == ECHO and not self._finalizing) or mendable:
            self._cause, self._cause_at = trouble, now

    def _end(self, trouble: Json, now: float) -> None:
        self._blame(trouble, now)
        self._ending = True

    def _may_restart(self) -> bool:
        if not self._cause or self._cause["grade"] not in (ECHO, WORKER):
            return False
        return self._attempt - self._requeues < self._plan.restarts and not self._repeats_itself()

    def _repeats_itself(self) -> bool:
        return self._early_error is not None and self._early_error == self._early_signature()

    def _early_signature(self) -> str | None:
        cause = self._cause
        if not cause or cause["grade"] != WORKER or self._cause_at - self._began > _EARLY:
            return None
        failure = cause["failure"]
        if failure["kind"] == "hang" or failure["exit_code"] in (137, 143):  # not its own doing
            return None
        lines = failure["evidence"].splitlines()
        errors = [line for line in lines if re.search(r"(Error|Exception)\b", line)] or lines[-1:]
        return f"{failure['exit_code']} {re.sub('[0-9]+', '', ''.join(errors[-1:]))}"

    def _advance(self, now: float) -> None:
        plan = self._plan
        if self._joined_at is None and len(self._members) == plan.nodes:
            self._begin(now)
        # A node 0 that is leaving lets its successor count the next attempt.
        over = not self._busy and (self._go or self._upset) and 0 not in self._vacant
        if over and not self._ending:
            self._conclude_attempt()
        all_ready = len(self._ready) == plan.nodes
        if all_ready and not self._ending and not self._go and not self._upset:
            self._go, self._port = True, self._pick_port(self._attempt)
            self._busy = set(self._members)
            self._began = self._last_output = now
        lowest = min(self._marks, default=0)
        if lowest >= wire.FINALIZE and self._joined_at is not None:
            self._ending = self._finalizing = True
        if self._ending and lowest >= wire.FINISHED and not self._verdict:
            self._verdict = failures.verdict(plan, self._cause, self._attempt, self._requeues, True)

    def _begin(self, now: float) -> None:
        self._joined_at = now
        self._vacant = {n: now for n, member in self._members.items() if member.report["leaving"]}
        self._upset, self._halt = None, False
        self._attempt = max(member.report["next"] for member in self._members.values())
        self._requeues = max(member.report["requeues"] for member in self._members.values())
        loss = failures.lost(0, "its agent was started again")
        if self._rejoin and self._requeues > self._plan.requeues:
            self._end(loss, now)
        elif any(member.report["veteran"] for member in self._members.values()):
            self._restarted_for = loss["failure"]

    def _conclude_attempt(self) -> None:
        if self._upset or self._may_restart():
            self._restarted_for = (self._upset or self._cause or {})["failure"]
            self._early_error = None if self._upset else self._early_signature()
            self._requeues += bool(self._upset)
            self._attempt += 1
            self._cause = self._upset = self._stacks_asked = None
            self._go = self._halt = False
            return
        if self._cause and self._repeats_itself():
            self._cause["failure"]["message"] += ", early and in the same way twice running"
        self._ending = True

    def _count(self, mark: int, change: int) -> None:
        self._marks[mark] += change
        if not self._marks[mark]:
            del self._marks[mark]


def _never_joined(missing: list[int], timeout: float) -> Json:
    names = ", ".join(map(str, missing[:20])) + (" and more" if len(missing) > 20 else "")
    return failures.trouble(
        FINAL,
        "node_lost",
        f"node{'s' * (len(missing) > 1)} {names} did not join within {timeout:g}s",
        node=missing[0],
        advice="See whether they started, and can reach node 0. `start_timeout` sets the wait.",
    )
