"""What one pod of a job shows."""

from __future__ import annotations

import attrs

from trainctl import Event, Failure, parse_events
from trainctl_k8s.client.kinds import Json, condition, dig, epoch

LOST_CODES = (137, 143, 255)
"""An agent that was killed, one that asks to be requeued, and a container whose node rebooted."""
TOLD_TO_STOP = 175
"""An agent that asks to be requeued after a TERM of its own, which may be a suspension's."""
NOT_STARTED = 128
FAILURE_COUNT = "batch.kubernetes.io/job-index-failure-count"

_SILENT_KUBELET_SECONDS = 60
_FIRST_PODS_SECONDS = 60
_NODE_LOST = ("DeletionByTaintManager", "DeletionByPodGC")
_SPEC_READ = (
    "nodeName",
    "schedulerName",
    "restartPolicy",
    "terminationGracePeriodSeconds",
    "schedulingGates",
)


def essentials(item: Json) -> Json:
    """A pod with only what is read here, since a client may hold thousands."""
    spec = {key: item["spec"][key] for key in _SPEC_READ if key in item["spec"]}
    spec["initContainers"] = [
        {"name": each["name"], "restartPolicy": each.get("restartPolicy")}
        for each in item["spec"].get("initContainers", ())
    ]
    status = dict(item.get("status", {}))
    for field in ("initContainerStatuses", "containerStatuses"):
        status[field] = [
            {key: value for key, value in each.items() if key != "volumeMounts"}
            for each in status.get(field, ())
        ]
    metadata = {key: value for key, value in item["metadata"].items() if key != "managedFields"}
    return {"metadata": metadata, "spec": spec, "status": status}


@attrs.frozen
class Pod:
    """One node's pod, as the API server last showed it."""

    item: Json
    node: int
    container: str

    @property
    def name(self) -> str:
        return str(self.item["metadata"]["name"])

    @property
    def uid(self) -> str:
        """A PyTorchJob gives a new pod the name of the one that it replaces."""
        return str(self.item["metadata"]["uid"])

    @property
    def host(self) -> str | None:
        name: str | None = dig(self.item, "spec", "nodeName")
        return name

    @property
    def phase(self) -> str:
        return str(dig(self.item, "status", "phase") or "Pending")

    @property
    def deleted(self) -> bool:
        return "deletionTimestamp" in self.item["metadata"]

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def gang_requeues(self) -> int:
        return int(dig(self.item, "metadata", "labels", "jobset.sigs.k8s.io/restart-attempt") or 0)

    @property
    def created(self) -> float:
        return epoch(self.item["metadata"]["creationTimestamp"])

    @property
    def status(self) -> Json:
        """That of the agent's container."""
        statuses = dig(self.item, "status", "containerStatuses") or ()
        return next((status for status in statuses if status["name"] == self.container), {})

    @property
    def statuses(self) -> list[Json]:
        fields = ("initContainerStatuses", "containerStatuses")
        return [status for field in fields for status in dig(self.item, "status", field) or ()]

    @property
    def running(self) -> bool:
        return dig(self.status, "state", "running") is not None

    @property
    def exit(self) -> Json | None:
        """How the agent last ended."""
        return _exit(self.status)

    @property
    def has_log(self) -> bool:
        return self.running or bool(self.exit and self.exit.get("containerID"))

    @property
    def verdict(self) -> Event | None:
        events = parse_events(str(dig(self.exit, "message") or "").encode())
        return next((event for event in reversed(events) if event["type"] == "verdict"), None)

    @property
    def ended_for_good(self) -> bool:
        """Its agent will not run again, so the job cannot go on."""
        code = dig(self.exit, "exitCode")
        return code is not None and code not in (*LOST_CODES, TOLD_TO_STOP) and not self.deleted

    def abandoned(self, now: float) -> bool:
        """Its grace is long over, and no kubelet has said that it ended."""
        if not self.deleted or self.finished:
            return False
        metadata = self.item["metadata"]
        due = epoch(metadata["deletionTimestamp"])
        # A live kubelet keeps to the grace that it has begun, even if a second deletion asks less.
        if not self._node_is_silent():
            full = dig(self.item, "spec", "terminationGracePeriodSeconds") or 0
            due += max(full - metadata.get("deletionGracePeriodSeconds", full), 0)
        return now > due + _SILENT_KUBELET_SECONDS

    def _node_is_silent(self) -> bool:
        """The node controller then takes Ready away. Unlike a kubelet, it gives no reason."""
        unready = condition(self.item, "Ready", status="False")
        return unready is not None and not unready.get("reason")

    def failure(self) -> Failure | None:
        """A cause of its end that its agent cannot know."""
        host = self.host
        code = dig(self.exit, "exitCode")
        if code and dig(self.exit, "reason") == "OOMKilled":
            return self._failure(
                kind="oom",
                message=f"node {self.node} ({host}) ran out of memory",
                advice="Raise the option memory, or use fewer data-loader workers. "
                "/dev/shm counts as the pod's memory.",
                exit_code=137,
            )
        if self.verdict and not self.deleted:
            return None
        if taken := condition(self.item, "DisruptionTarget"):
            lost = taken.get("reason") in _NODE_LOST
            return self._failure(
                kind="node_lost" if lost else "preempted",
                message=f"node {self.node} ({host}) was {'lost' if lost else 'evicted'}",
                evidence=f"{taken.get('reason')}: {taken.get('message', '')}",
            )
        if self.deleted:
            return None
        if self.phase == "Failed" and (reason := dig(self.item, "status", "reason")):
            return self._failure(
                kind="preempted" if reason == "Evicted" else "unschedulable",
                message=f"the kubelet of {host} stopped node {self.node}: {reason}",
                evidence=dig(self.item, "status", "message") or "",
            )
        return self._exit_failure(code) if code else self._init_failure()

    def _exit_failure(self, code: int) -> Failure:
        said = str(dig(self.exit, "message") or "")
        if code in (127, NOT_STARTED):
            return self._failure(
                kind="image",
                message=f"the container of node {self.node} could not start trainctl's agent",
                evidence=said,
                advice="The image needs bash and python3 (3.8 or later) on its PATH.",
            )
        if code in (*LOST_CODES, TOLD_TO_STOP) or (code == 125 and said):
            message = f"node {self.node} was lost: its agent ended with {code}"
            return self._failure(kind="node_lost", message=message, evidence=said)
        message = f"the agent of node {self.node} exited with {code} and left no result"
        return self._failure(kind="unknown", message=message, evidence=said)

    def _init_failure(self) -> Failure | None:
        specs = dig(self.item, "spec", "initContainers") or ()
        sidecars = {spec["name"] for spec in specs if spec.get("restartPolicy") == "Always"}
        for status in dig(self.item, "status", "initContainerStatuses") or ():
            ended = _exit(status)
            if ended and ended["exitCode"] and status["name"] not in sidecars:
                return self._failure(
                    kind="step",
                    step=status["name"],
                    message=f"the init container {status['name']} of node {self.node} exited "
                    f"with {ended['exitCode']}",
                    evidence=ended.get("message", "").rstrip(),
                    exit_code=ended["exitCode"],
                )
        return None

    def _failure(self, **fields: object) -> Failure:
        return Failure(node=self.node, host=self.host, **fields)  # type: ignore[arg-type]


def _exit(status: Json) -> Json | None:
    if dig(status, "state", "running") is not None:
        return None
    ended: Json | None = dig(status, "state", "terminated") or dig(
        status, "lastState", "terminated"
    )
    return ended


def newest(pods: list[Pod]) -> list[Pod]:
    """Each node's latest pod, since all were last replaced. `pods` are oldest first."""
    requeues = max((pod.gang_requeues for pod in pods), default=0)
    by_node = {pod.node: pod for pod in pods if pod.gang_requeues == requeues}
    return [by_node[node] for node in sorted(by_node)]


def were_replaced(pods: list[Pod]) -> bool:
    """Whether some of these pods took the place of others."""
    for pod in pods:
        failures = dig(pod.item, "metadata", "annotations", FAILURE_COUNT)
        if pod.gang_requeues or int(failures or 0) or (pod.verdict or {}).get("requeues"):
            return True
    # A PyTorchJob leaves no count, but makes its first pods all at once.
    return bool(pods) and pods[-1].created - pods[0].created > _FIRST_PODS_SECONDS
