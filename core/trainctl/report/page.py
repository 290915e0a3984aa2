"""Gather what the page shows."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import attrs

from trainctl.agent.protocol.events import Event, Note, PhaseStart, Restart, Start
from trainctl.agent.protocol.verdicts import Verdict
from trainctl.errors import TrainctlError
from trainctl.model.status import Failure, Status
from trainctl.model.step_pattern import step_pattern
from trainctl.report import charts
from trainctl.report.digest import LogDigest
from trainctl.report.goodput import Account, Evidence, account_for
from trainctl.report.timeline import Span, phase_times, spans_of, with_hangs
from trainctl.runs import wording
from trainctl.runs.attempts import Attempts
from trainctl.runs.events import of_kind
from trainctl.runs.follow import Update
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Observation
from trainctl.templating import render_template

_LONGEST_LINE = 2000


@attrs.frozen(kw_only=True)
class FailedAttempt:
    """A row of the table of attempts that failed."""

    attempt: int
    time: float | None
    failure: Failure
    outcome: str


@attrs.frozen
class Report:
    """The page, and the account of the time that it shows."""

    page: str
    account: Account

    def figures(self) -> dict[str, object]:
        """What `report --json` says of the time."""

        def rows(key: str, name: Callable[[Failure], str | None]) -> list[dict[str, object]]:
            losses = self.account.losses(name)
            return [{key: x.name, "failures": x.failures, "seconds": x.seconds} for x in losses]

        return {
            "goodput": self.account.goodput,
            "seconds": self.account.seconds,
            "lost_by_cause": rows("kind", _kind),
            "lost_by_host": rows("host", _host),
        }


def build_report(run: Tracker, patterns: Sequence[str], warn: Callable[[str], None]) -> Report:
    digest = digest_for(run, patterns)
    status = run.status()
    notes = []
    try:
        digest.read(run.updates(following=False))
        digest.read([Update(events=run.events())])
    except TrainctlError as error:
        notes.append(f"the logs could not be read in full: {error}")
    notes += digest.warnings
    for note in notes:
        warn(note)
    return report_on(status, digest, notes)


def report_on(status: Status, digest: LogDigest, notes: Sequence[str] = ()) -> Report:
    events, (start, end) = digest.events, _extent(status, digest)
    signs = sorted([*digest.printed, *(event.time for event in events)])
    attempts = Attempts(status.nodes, Observation(state="ended"), events)
    failed_attempts = _failed_attempts(attempts, status)
    account = account_of(status, digest)
    spans = spans_of(events, [*signs, end] if status.state == "running" else signs, end)
    spans = with_hangs(spans, _hung_since(account))
    blamed = {failure.node for failure in account.failures.values() if failure.node is not None}
    series = sorted(digest.metrics.series.items(), key=lambda item: (item[0] != "loss", item[0]))
    margin = 7 * max(map(len, status.roles or ()), default=0)
    page = render_template(
        "trainctl.report",
        "report.html.j2",
        status=status,
        submitted=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(status.created)),
        start=start,
        total=end - start,
        account=account,
        losses={"Cause": account.losses(_kind), "Host": account.losses(_host)},
        timeline=charts.timeline(spans, start, end, blamed, margin) if spans else None,
        phases=phase_times(spans),
        failed_attempts=failed_attempts,
        plots=[charts.plot(name, values) for name, values in series],
        notes=list(dict.fromkeys([*notes, *(note.text for _, note in of_kind(Note, events))])),
        last_lines="\n".join(str(line)[:_LONGEST_LINE] for line in digest.last_lines),
        duration=charts.duration,
        facts=wording.description(status),
        place=wording.place,
        host_of=_host_finder(events),
        roles=_roles_of_nodes(status, attempts),
    )
    return Report(wording.printable_lines(page), account)


def account_of(status: Status, digest: LogDigest) -> Account:
    """Where the run's time went."""
    events, (start, end) = digest.events, _extent(status, digest)
    attempts = Attempts(status.nodes, Observation(state="ended"), events)
    evidence = Evidence(
        start=start,
        end=end,
        events=events,
        printed=digest.printed,
        steps=digest.steps(),
        failures={each.attempt - 1: each.failure for each in _failed_attempts(attempts, status)},
        is_queued=status.state == "pending",
    )
    return account_for(evidence)


def _extent(status: Status, digest: LogDigest) -> tuple[float, float]:
    """From its submission to its last sign of life, or to now."""
    signs = [*digest.printed, *(event.time for event in digest.events)]
    now = [] if status.done else [time.time()]
    start = min([status.created, *signs])
    return start, max([status.ended or start, *signs, *now])


def _kind(failure: Failure) -> str:
    return failure.kind


def _host(failure: Failure) -> str | None:
    return failure.host


def digest_for(run: Tracker, patterns: Sequence[str] = ()) -> LogDigest:
    return LogDigest(patterns, _step_pattern_of(run), _main_role_of(run))


def _main_role_of(run: Tracker) -> str:
    """Without a colleague's recipe at hand, it is taken to be the last."""
    described = (run.record.description or {}).get("recipe", {}).get("roles") or {}
    names = [name for name in run.info.roles or () if not described.get(name, {}).get("background")]
    return names[-1] if names else ""


def _step_pattern_of(run: Tracker) -> str | None:
    """The recipe's. An old record has none, and in another a masked secret may have spoilt it."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        pattern: str = (run.record.description or {})["recipe"]["progress"]["pattern"]
        step_pattern(pattern)
        return pattern
    return None


def _hung_since(account: Account) -> dict[int, float]:
    """By attempt, counted from 1."""
    return {
        attempt + 1: period.start
        for attempt, failure in account.failures.items()
        for period in account.periods
        if (failure.kind, period.use, period.lost_to) == ("hang", "detection", attempt)
    }


def _roles_of_nodes(status: Status, attempts: Attempts) -> dict[int, str]:
    """The last that each had."""
    by_rank = [name for name, nodes in (status.roles or {}).items() for _ in range(nodes)]
    seatings = (attempts.members(number) for number in range(attempts.count))
    pairs = (pair for members in seatings for pair in zip(members, by_rank, strict=False))
    return {node: role for node, role in pairs if node is not None}


def _host_finder(events: Sequence[Event]) -> Callable[[Span], str | None]:
    """By each agent's own word: a member's index is not its rank, by which attempts list hosts."""
    starts: defaultdict[int, list[tuple[float, str | None]]] = defaultdict(list)
    for event, start in of_kind(Start, events):
        starts[event.node].append((event.time, start.host))
    return lambda span: next((h for at, h in reversed(starts[span.node]) if at <= span.start), None)


def _failed_attempts(attempts: Attempts, status: Status) -> list[FailedAttempt]:
    """What ended each attempt that failed, when, and what followed."""
    events = attempts.events
    # An old record has no earlier failures, but the events may tell.
    failures = attempts.earlier_failures() if status.failures is None else status.failures
    numbered = {failure.attempt or 0: failure for failure in failures}
    last = max(status.attempts, attempts.count, 1) - 1
    if status.failure:
        numbered[last] = attempts.placed(status.failure, last)

    restarted = {event.attempt - 1: event.requeues for event, _ in of_kind(Restart, events)}
    rows = []
    for number, failure in sorted(numbered.items()):
        own = [event for event in events if event.attempt == number]
        stops = [event.time for event in own if _is_stopping(event)]
        if status.failure and number == last:
            outcome = "ended the run"
        elif number in restarted:
            outcome = "restarted in place"
            if own and restarted[number] > own[-1].requeues:
                outcome = "node replaced" if failure.host else "resumed"
        else:
            outcome = "requeued" if own else "went on"
        rows.append(
            FailedAttempt(
                attempt=number + 1,
                time=min(stops, default=own[-1].time if own else None),
                failure=failure,
                outcome=outcome,
            )
        )
    return rows


def _is_stopping(event: Event) -> bool:
    if isinstance(event.body, PhaseStart):
        return event.body.phase in ("stop", "finalize")
    return isinstance(event.body, Verdict)
