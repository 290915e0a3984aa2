"""A submitted job: finding its objects, and deleting them."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Sequence

import attrs

from trainctl import Event, Failure, TrainctlError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import EVENT, Json, Kind, condition, dig, pruned
from trainctl_k8s.manifests import names
from trainctl_k8s.run.address import Address, run_annotation_on
from trainctl_k8s.run.pod_state import Pod, essentials, newest
from trainctl_k8s.run.pod_watch import PodWatch

_FAILURES = ("Failed", "FailureTarget")
_SUCCESSES = ("Complete", "Completed", "Succeeded")
_BEFORE_JOINING = (None, "unpack", "join")


@attrs.frozen(kw_only=True)
class Controller:
    """The layout of one kind of job. `{}` in a text stands for the job's name."""

    kind: Kind
    pod_selector: str
    node_label: str
    container: str = names.CONTAINER
    children: tuple[tuple[Kind, str], ...] = ()
    """The objects between it and its pods, from the top down."""
    counts_losses: bool = True
    """Whether it gives up on a pod that is lost again and again."""
    policy: tuple[str, ...] = ("spec",)
    """Where it keeps `suspend`, and `activeDeadlineSeconds` if it has no children."""


@attrs.frozen(kw_only=True)
class Ending:
    """The reason for which a client ended the job, and what it knew then."""

    cancelled: bool = False
    failure: Failure | None = None
    events: Sequence[Event] = ()
    hosts: Sequence[str | None] | None = None
    cancelled_by: str | None = None

    def annotation(self) -> Json:
        return {names.ENDING_ANNOTATION: json.dumps(attrs.asdict(self))}

    @staticmethod
    def on(item: Json | None) -> Ending | None:
        with contextlib.suppress(TypeError, ValueError, KeyError):
            found = json.loads(dig(item, "metadata", "annotations", names.ENDING_ANNOTATION))
            failure = found["failure"] and Failure(**found["failure"])
            return Ending(
                cancelled=found["cancelled"],
                failure=failure,
                events=found["events"],
                hosts=found.get("hosts"),
                cancelled_by=text_or_none(found.get("cancelled_by")),
            )
        return None


class Handle:
    """A submitted job, as the client sees it.

    It keeps what each pod last showed, since a controller may delete the pod between two polls.
    """

    def __init__(
        self,
        api: Api,
        controller: Controller,
        address: Address,
        *,
        may_read_log: Callable[[], bool] = lambda: True,
    ) -> None:
        self.api = api
        self.controller = controller
        self.address = address
        self.may_read_log = may_read_log
        """Asked before a running pod's log is read, which a long listing does without."""
        self.watch = PodWatch(api, controller.pod_selector.format(address.name), self.pod)
        self.ending: Ending | None = None
        self.failed_verdicts: dict[int, Event] = {}
        self.success: Event | None = None
        self.last_pods: dict[int, Pod] = {}
        self.stored_events: Sequence[Event] | None = None
        """Those of lasting storage, once the job has ended and they have been read."""
        self.crashes: dict[int, dict[str, Failure]] = {}
        self.recent_events: tuple[float, Sequence[Event]] = (float("-inf"), ())
        self.trained: Event | None = None
        """The latest that shows an attempt's workers to have run."""
        self.joined = 0.0
        """When an agent last did what it does only once all nodes have joined."""
        self.noted = -1
        """The attempt after which this client has told a suspended job to go on."""

    def top(self) -> Json | None:
        return self.api.get(self.controller.kind, self.address.name)

    def is_suspended(self, top: Json | None) -> bool:
        return bool(dig(top, *self.controller.policy, "suspend"))

    def pod(self, item: Json) -> Pod:
        node = int(item["metadata"]["labels"].get(self.controller.node_label, 0))
        pod = Pod(essentials(item), node, self.controller.container)
        if pod.created >= self.last_pods.get(node, pod).created:
            self.last_pods[node] = pod
        if verdict := pod.verdict:
            self.remember(verdict)
        elif pod.phase == "Failed" and not pod.deleted and (failure := pod.failure()):
            self.crashes.setdefault(node, {})[pod.uid] = failure
        return pod

    def pods(self) -> list[Pod]:
        """Oldest first."""
        return self.watch.listed()

    def remember(self, event: Event) -> None:
        if event.get("phase") == "train" or "rank" in event:
            self.trained = max(self.trained or event, event, key=lambda each: each["time"])
        if event.get("phase") not in _BEFORE_JOINING or event.get("agreed"):
            self.joined = max(self.joined, event["time"])
        if event["type"] != "verdict":
            return
        if event["state"] != "succeeded":
            self.failed_verdicts[event["node"]] = event
        elif event.get("agreed"):
            self.success = event

    def hosts(self, pods: Sequence[Pod]) -> list[str | None] | None:
        by_node = {pod.node: pod.host for pod in pods if pod.host}
        if not by_node:
            return None
        return [by_node.get(node) for node in range(self.address.nodes)]

    def last_hosts(self) -> list[str | None] | None:
        """Also of the pods that have gone since this client saw them."""
        return self.hosts(newest(list(self.last_pods.values())))

    def lineage(self, top: Json) -> tuple[list[Json], bool]:
        """The job and those of its children that exist; and whether all could be looked for."""
        found = [top]
        for kind, name in self.controller.children:
            try:
                child = self.api.get(kind, name.format(self.address.name))
            except ApiError:
                return found, False
            if not child:
                break
            found.append(child)
        return found, True

    def recall(self, top: Json | None) -> Ending | None:
        self.ending = self.ending or Ending.on(top)
        # A cancel ends the pods first, which may fail the job before it is deleted.
        has_failed = condition(top, *_FAILURES)
        if not self.ending and (not top or has_failed or "deletionTimestamp" in top["metadata"]):
            with contextlib.suppress(ApiError):
                self.ending = Ending.on(self.api.get(EVENT, f"{self.address.name}.ended"))
        return self.ending

    def announce(self, ending: Ending, top: Json | None) -> None:
        """Before anything is ended, or another client might see the end and no reason for it."""
        reason = "Cancelled" if ending.cancelled else "Stopped"
        message = ending.failure.message[:1000] if ending.failure else "Deleted by trainctl"
        message += f" for {ending.cancelled_by}" if ending.cancelled_by else ""
        self.leave_event("ended", reason, message, top, ending.annotation())

    def remove(self, ending: Ending | None, *, all_owned: bool = False) -> None:
        """Delete the job and all that it owns."""
        self.api.delete(self.controller.kind, self.address.name)
        self.ending = ending or self.ending
        # The garbage collector would do this too, except for parts that have no owner yet.
        for api_version, kind, plural, part in () if all_owned else self.address.parts:
            with contextlib.suppress(ApiError):
                self.api.delete(Kind(api_version, kind, plural), part)

    def leave_event(
        self, suffix: str, reason: str, message: str, top: Json | None, annotations: Json
    ) -> None:
        """An Event outlasts the job for a while, and then goes by itself. It can find the run."""
        kind, name = self.controller.kind, self.address.name
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.api.now()))
        about = {"apiVersion": kind.api_version, "kind": kind.name, "name": name}
        scheduler = dig(top, "metadata", "labels", names.SCHEDULER_LABEL)
        metadata = {
            "name": f"{name}.{suffix}",
            "labels": pruned({names.SCHEDULER_LABEL: scheduler}),
            "annotations": pruned({names.RUN_ANNOTATION: run_annotation_on(top), **annotations}),
        }
        event = EVENT.new(
            metadata,
            involvedObject={**about, "namespace": self.api.namespace},
            type="Normal",
            reason=reason,
            message=message,
            source={"component": "trainctl"},
            firstTimestamp=now,
            lastTimestamp=now,
        )
        with contextlib.suppress(TrainctlError):
            self.api.create(EVENT, event)


def text_or_none(value: object) -> str | None:
    return value if isinstance(value, str) else None


def owner_reference(kind: Kind, item: Json) -> Json:
    """Without blockOwnerDeletion: Trainer's runtime would wait for its own owner."""
    identity = {field: item["metadata"][field] for field in ("name", "uid")}
    return {"apiVersion": kind.api_version, "kind": kind.name, **identity}


def final_condition(top: Json | None) -> Json | None:
    # Failure first: a PyTorchJob can have both.
    return condition(top, *_FAILURES, *_SUCCESSES)


def has_succeeded(item: Json) -> bool:
    return dig(final_condition(item), "type") in _SUCCESSES
