"""What a seed stands for: a scheduler, a small job, and one to three faults."""

import random
from typing import NamedTuple

# A local case costs a third of one on Kubernetes.
SHARES = {"local": 60, "slurm": 19, "job": 8, "jobset": 5, "trainjob": 4, "pytorchjob": 4}

WORKER_FAULTS = ("kill_worker", "crash_worker", "spoil_host")
LOSSES = ("kill_agent", "kill_guardian", "kill_both", "freeze_agent", "freeze_both")
CANCELS = ("cancel", "force_cancel")
SUPERVISOR_FAULTS = ("kill_supervisor", "freeze_supervisor")
ENDS_RUN = (*CANCELS, "delete_job", "kill_step")
ENDS_ATTEMPT = (*WORKER_FAULTS, *LOSSES, "preempt", *CANCELS, "delete_job")


class Fault(NamedTuple):
    """A fault that is to be thrown `delay` seconds into a moment."""

    name: str
    moment: str
    node: int
    delay: float
    races: bool
    """The job is not held for it, so it falls wherever the job has got to."""


class Case(NamedTuple):
    """All that one trial is made of."""

    seed: str
    scheduler: str
    nodes: int
    procs_per_node: int
    restarts: int
    requeues: int
    faults: tuple[Fault, ...]
    spares: int = 0
    min_nodes: int | None = None

    @property
    def elastic(self):
        return bool(self.spares or self.min_nodes)

    @property
    def on_kubernetes(self):
        return self.scheduler not in ("local", "slurm")


def draw(seed):
    choose = random.Random(seed)
    (scheduler,) = choose.choices(list(SHARES), list(SHARES.values()))
    nodes = choose.choice((1, 2, 2, 2, 3)) if scheduler == "local" else 2
    spares, min_nodes = choose.choice(((0, None),) * 4 + ((1, None), (2, None), (0, 1), (1, 1)))
    min_nodes = min_nodes if nodes > 1 else None
    faults = []
    for _ in range(choose.choice((1, 2, 2, 3, 3, 3, 3))):
        moment = choose.choice(_moments_after(faults))
        name = choose.choice(_faults_at(moment, scheduler))
        races = moment in ("setup", "train", "finalize") and choose.random() < 0.2
        delay = choose.random() ** 2 * _span(moment, scheduler)
        faults.append(Fault(name, moment, choose.randrange(nodes + spares), round(delay, 3), races))
        if name in ENDS_RUN and moment == "submission":  # there will be nothing left to harm
            break
    return Case(
        seed=seed,
        scheduler=scheduler,
        nodes=nodes,
        procs_per_node=choose.choice((1, 2)),
        restarts=choose.choice((0, 1, 3, 3)),
        requeues=choose.choice((0, 1, 3, 3)) or int(bool(spares or min_nodes)),
        spares=spares,
        min_nodes=min_nodes,
        faults=tuple(faults),
    )


def _span(moment, scheduler):
    """About how many seconds a moment lasts when nothing holds it."""
    if moment in ("submission", "restart"):
        return 0.05 if scheduler == "local" else 0.5
    return 0.2


def _moments_after(earlier):
    if not earlier:
        return (*["submission"] * 3, "setup", *["train"] * 8, "finalize")
    last = earlier[-1]
    if last.moment == "finalize":
        return ("finalize",)
    stopping = last.moment in ("train", "stop") and last.name in ENDS_ATTEMPT
    if any(fault.name in ENDS_RUN for fault in earlier):
        return ("stop", "stop", "stop", "finalize") if stopping else ("finalize",)
    if stopping:
        return (*["stop"] * 3, *["restart"] * 4, "train", "finalize")
    if last.moment == "submission":
        return ("setup", "train", "train", "finalize")
    return (*["train"] * 6, "finalize")


def _faults_at(moment, scheduler):
    names = [*LOSSES, "kill_agent", *["blip", "preempt"] * 2, *CANCELS, "kill_client"]
    names += SUPERVISOR_FAULTS if scheduler == "local" else ["delete_job"]
    names += {
        "submission": ["kill_client"] * 4,
        "setup": ["kill_step"],
        "train": WORKER_FAULTS * 3,
        "stop": WORKER_FAULTS,
        "restart": [],
        "finalize": ["kill_step"] * 2,
    }[moment]
    return names
