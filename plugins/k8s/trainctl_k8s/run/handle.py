"""A submitted job: finding its objects, and ending it."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator, Sequence

import attrs

from trainctl import Event, Failure, Ref, TrainctlError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import EVENT, JOB, POD, Json, Kind, condition, dig
from trainctl_k8s.manifests import names
from trainctl_k8s.run.pod_state import Pod

_FAILURES = ("Failed", "FailureTarget")
_SUCCESSES = ("Complete", "Completed", "Succeeded")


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
class Address:
    """The `Ref` of a job."""

    context: str | None
    server: str | None
    namespace: str | None
    name: str
    run_id: str
    nodes: int
    requeues: int
    gang_restarts: bool
    stuck_timeout: float
    start_timeout: float
    parts: Sequence[Sequence[str]]
    """The API version, kind, plural and name of each object that the job owns."""
    artifacts: str | None
    mover: Json | None
    """The pod template of a data mover that sees `artifacts`."""

    @staticmethod
    def of(ref: Ref) -> Address:
        return Address(**{field: ref[field] for field in attrs.fields_dict(Address)})


@attrs.frozen(kw_only=True)
class Ending:
    """Why a client ended the job."""

    cancelled: bool = False
    failure: Failure | None = None
    events: Sequence[Event] = ()

    def annotation(self) -> Json:
        return {names.ENDING_ANNOTATION: json.dumps(attrs.asdict(self))}

    @staticmethod
    def on(item: Json | None) -> Ending | None:
        with contextlib.suppress(TypeError, ValueError, KeyError):
            found = json.loads(dig(item, "metadata", "annotations", names.ENDING_ANNOTATION))
            failure = found["failure"] and Failure(**found["failure"])
            return Ending(cancelled=found["cancelled"], failure=failure, events=found["events"])
        return None


class Handle:
    """A submitted job, as the client sees it.

    It keeps what each pod last showed, since a controller may delete the pod between two polls.
    """

    def __init__(self, api: Api, controller: Controller, address: Address) -> None:
        self.api = api
        self.controller = controller
        self.address = address
        self.selector = controller.pod_selector.format(address.name)
        self.ending: Ending | None = None
        self.failed_verdicts: dict[int, Event] = {}
        self.crashes: dict[int, dict[str, Failure]] = {}
        self.recent_events: tuple[float, Sequence[Event]] = (float("-inf"), ())
        self._listed: tuple[str, set[str]] = ("", set())

    def top(self) -> Json | None:
        return self.api.get(self.controller.kind, self.address.name)

    def pod(self, item: Json) -> Pod:
        node = int(item["metadata"]["labels"].get(self.controller.node_label, 0))
        pod = Pod(item, node, self.controller.container)
        if verdict := pod.verdict:
            self.remember(verdict)
        elif pod.phase == "Failed" and not pod.deleted and (failure := pod.failure()):
            self.crashes.setdefault(node, {})[pod.uid] = failure
        return pod

    def pods(self) -> list[Pod]:
        """Oldest first."""
        listing = self.api.listing(POD, labelSelector=self.selector)
        items = sorted(listing["items"] or (), key=lambda i: i["metadata"]["creationTimestamp"])
        if not self.controller.counts_losses:
            self._notice_replaced(listing["metadata"]["resourceVersion"], items)
        return [self.pod(item) for item in items]

    def changes(self, since: str, seconds: int) -> Iterator[tuple[Pod, bool]]:
        """Each state of a pod after that version of the list, and whether it is the pod's last."""
        query = {"labelSelector": self.selector, "resourceVersion": since}
        for batch in self.api.lines("watch", POD, watch=True, timeoutSeconds=seconds, **query):
            for change in map(json.loads, batch):
                if change["type"] == "ERROR":  # the server no longer has that version
                    return
                yield self.pod(change["object"]), change["type"] == "DELETED"

    def _notice_replaced(self, version: str, items: list[Json]) -> None:
        """A failed pod is deleted at once, so that only a watch can show it."""
        uids = {item["metadata"]["uid"] for item in items}
        (since, before), self._listed = self._listed, (version, uids)
        if before - uids:
            with contextlib.suppress(TrainctlError, ValueError):
                list(self.changes(since, 1))

    def remember(self, event: Event) -> None:
        if event["type"] == "verdict" and event["state"] != "succeeded":
            self.failed_verdicts[event["node"]] = event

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

    def halt(self, ending: Ending, *, has_pods: bool) -> None:
        """End a job that would hold its devices in vain, and keep its logs if that can be done."""
        kind, name, policy = self.controller.kind, self.address.name, self.controller.policy
        if has_pods:
            with contextlib.suppress(ApiError):
                self.api.patch(kind, name, {"metadata": {"annotations": ending.annotation()}})
                if self.controller.children:
                    kind, name = JOB, self.controller.children[-1][1].format(name)
                # A deadline, since Kueue would undo a suspension.
                patch: Json = {"activeDeadlineSeconds": 1}
                for key in reversed(policy):
                    patch = {key: patch}
                self.api.patch(kind, name, patch)
                self.ending = ending
                return
        self.announce(ending)
        self.remove(ending)

    def announce(self, ending: Ending) -> None:
        """Before anything is ended, or another client might see the end and no reason for it."""
        with contextlib.suppress(TrainctlError):
            self.api.create(EVENT, self._last_event(ending))

    def remove(self, ending: Ending | None, *, all_owned: bool = False) -> None:
        """Delete the job and all that it owns."""
        self.api.delete(self.controller.kind, self.address.name)
        self.ending = ending or self.ending
        # The garbage collector would do this too, except for parts that have no owner yet.
        for api_version, kind, plural, part in () if all_owned else self.address.parts:
            with contextlib.suppress(ApiError):
                self.api.delete(Kind(api_version, kind, plural), part)

    def _last_event(self, ending: Ending) -> Json:
        kind, name = self.controller.kind, self.address.name
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.api.now()))
        about = {"apiVersion": kind.api_version, "kind": kind.name, "name": name}
        return EVENT.new(
            {"name": f"{name}.ended", "annotations": ending.annotation()},
            involvedObject={**about, "namespace": self.api.namespace},
            type="Normal",
            reason="Cancelled" if ending.cancelled else "Stopped",
            message=ending.failure.message[:1000] if ending.failure else "Deleted by trainctl",
            source={"component": "trainctl"},
            firstTimestamp=now,
            lastTimestamp=now,
        )


def owner_reference(kind: Kind, item: Json) -> Json:
    """Without blockOwnerDeletion: Trainer's runtime would wait for its own owner."""
    identity = {field: item["metadata"][field] for field in ("name", "uid")}
    return {"apiVersion": kind.api_version, "kind": kind.name, **identity}


def final_condition(top: Json | None) -> Json | None:
    # Failure first: a PyTorchJob can have both.
    return condition(top, *_FAILURES, *_SUCCESSES)


def has_succeeded(item: Json) -> bool:
    return dig(final_condition(item), "type") in _SUCCESSES
