"""What may follow from the faults that struck. It knows the journal, and nothing of trainctl's."""

from typing import NamedTuple

from faults.chaos.cases import CANCELS, LOSSES, WORKER_FAULTS
from faults.chaos.journal import REPORTED, last_attempt, select, world_size
from faults.chaos.processes import JobProcess


class Strike(NamedTuple):
    """A fault that struck, with the moment at which it really did."""

    name: str
    moment: str
    node: int
    victim: JobProcess | None = None
    was_saving: bool = False
    """The victim had been told to stop, so its death is the cause of nothing."""


class Ending(NamedTuple):
    """How a run ended. `culprit` is the rank, step or node that is blamed, where that is known."""

    state: str
    exit_code: int
    kind: str | None = None
    culprit: int | str | None = None

    @staticmethod
    def of(status):
        failure = status["failure"] or {}
        field = {"exit": "rank", "signal": "rank", "step": "step"}.get(failure.get("kind"))
        return Ending(status["state"], status["exit_code"], failure.get("kind"), failure.get(field))


SUCCEEDED = Ending("succeeded", 0)
CANCELLED = Ending("cancelled", 143)
NODE_LOST = Ending("failed", 125, "node_lost")
PREEMPTED = Ending("failed", 143, "preempted")
UNREACHED = Ending("failed", 125, "network")
UNKNOWN = Ending("failed", 125, "unknown")
_WORKER_ENDS = {
    "kill_worker": (137, "signal"),
    "crash_worker": (7, "exit"),
    "spoil_host": (8, "exit"),
}


def violations(case, strikes, lines, status):
    ending, allowed = Ending.of(status), set(allowed_endings(case, strikes))
    if ending == SUCCEEDED:
        yield from (f"false success: {reason}" for reason in _unfinished(case, lines))
    elif ending not in allowed:
        yield f"wrong ending: {tuple(ending)}, not one of {[SUCCEEDED, *sorted(allowed, key=str)]}"
    elif ending == NODE_LOST:
        yield from _wrong_node(strikes, status["failure"]["node"])
    yield from _wrong_attempts(case, strikes, lines, status)
    yield from _overlaps(lines)


def allowed_endings(case, strikes):
    """Besides a success, which only the journal can justify."""
    yield from _after_process_faults(case, strikes)
    yield from _after_losses(case, strikes)
    if _named(strikes, *CANCELS):
        yield CANCELLED
    if _named(strikes, "delete_job"):
        # Agents cannot tell a deletion from an eviction. Slurm itself says that it was cancelled.
        yield from (UNKNOWN, PREEMPTED) if case.on_kubernetes else (CANCELLED,)
    submitters = _named(strikes, "kill_client", "kill_supervisor")
    if any(strike.moment == "submission" for strike in submitters):
        yield UNKNOWN


def _named(strikes, *names):
    return [strike for strike in strikes if strike.name in names]


def _worker_failures(strikes):
    return [strike for strike in _named(strikes, *WORKER_FAULTS) if not strike.was_saving]


def _after_process_faults(case, strikes):
    for strike in _named(strikes, "kill_step"):
        yield Ending("failed", 137, "step", strike.victim.phase)
    failures = _worker_failures(strikes)
    is_spent = len({strike.victim.attempt for strike in failures}) > case.restarts
    repeats_itself = any(len(_named(failures, name)) > 1 for name in WORKER_FAULTS[1:])
    # The first failure stands when something else keeps the restart from happening.
    is_cut_short = _named(strikes, *LOSSES, "preempt", "delete_job", *CANCELS)
    for strike in failures if is_spent or repeats_itself or is_cut_short else ():
        code, kind = _WORKER_ENDS[strike.name]
        yield Ending("failed", code, kind, strike.victim.who)


def _after_losses(case, strikes):
    losses, preemptions = _named(strikes, *LOSSES), _named(strikes, "preempt")
    is_final = (
        len(losses + preemptions + _named(strikes, "spoil_host")) > case.requeues
        or any(strike.moment in ("finalize", "end") for strike in losses + preemptions)
        or _named(strikes, "delete_job", "kill_supervisor")  # nothing is left to requeue it
        or (case.scheduler == "local" and preemptions)  # TERM is a person's, or a shutdown's
    )
    if is_final and losses:
        yield NODE_LOST
    if is_final and preemptions:
        yield PREEMPTED
    # A node that has never heard from node 0 can say only that it did not answer.
    early = [strike for strike in losses if strike.moment in ("submission", "start", "restart")]
    if is_final and any(strike.node == 0 for strike in early):
        yield UNREACHED


def _wrong_node(strikes, node):
    harmed = {strike.node for strike in _named(strikes, *LOSSES, "preempt")}
    if node is not None and node not in harmed and not _named(strikes, "delete_job"):
        yield f"wrong node: {node} is called lost, and only {harmed} came to harm"


def _unfinished(case, lines):
    attempt = last_attempt(lines)
    done = {line.who for line in select(lines, "train", "finishes") if line.attempt == attempt}
    size = world_size(lines, case)
    if size < (case.min_nodes or case.nodes) * case.procs_per_node:
        yield f"attempt {attempt} had only {size} ranks"
    if missing := set(range(size)) - done:
        yield f"ranks {missing} of attempt {attempt} did not finish"
    for phase in ("setup", "finalize"):
        latest = {line.who: line.what for line in select(lines, phase)}
        missing = {n for n in range(case.nodes + case.spares) if latest.get(n) != "finishes"}
        if len(missing) > case.nodes + case.spares - size // case.procs_per_node:
            yield f"{phase} did not finish on nodes {missing}"


def _wrong_attempts(case, strikes, lines, status):
    restarts = min(len(_worker_failures(strikes)), case.restarts)
    requeues = min(len(_named(strikes, *LOSSES, "preempt", "spoil_host")), case.requeues)
    attempt = last_attempt(lines)
    begun = 0 if attempt is None else attempt + 1
    if begun > 1 + restarts + requeues:
        yield f"too many attempts: {begun}, for {restarts} restarts and {requeues} requeues"
    if status["state"] == "succeeded" and status["attempts"] != begun:
        yield f"miscounted attempts: {status['attempts']}, and {begun} began"


def _overlaps(lines):
    attempts = [line.attempt for line in select(lines, "train")]
    if attempts != sorted(attempts):
        yield "overlap: a worker ran beside those of a later attempt"
    starts = select(lines, "train", "starts")
    if len(starts) != len(set(starts)):
        yield "repeated attempt: a rank started twice under one number"
    if REPORTED in lines and select(lines[lines.index(REPORTED) :], "train"):
        yield "early ending: a worker ran after the run was said to be over"
