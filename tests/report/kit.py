"""Events and log lines at times that a test chooses."""

from trainctl.agent.protocol.events import stamp
from trainctl.runs.events import typed_events

WHERE = {
    "id": "i",
    "name": "n",
    "backend": "b",
    "scheduler": "s",
    "target": None,
    "output_dir": "/o",
    "created": 0,
}


def event(kind, time, node=0, attempt=0, requeues=0, **fields):
    where = {"node": node, "attempt": attempt, "requeues": requeues}
    state = {"state": "failed" if "failure" in fields else "succeeded"}
    (typed,) = typed_events([{"type": kind, "time": time, **where, **state, **fields}])
    return typed


def log(lines):
    """Each is a time and a text, and perhaps a source other than rank 0."""

    def line(time, text, source="rank 0"):
        return stamp(time) + f"[{source}] {text}\n".encode()

    return b"".join(line(*each) for each in lines)
