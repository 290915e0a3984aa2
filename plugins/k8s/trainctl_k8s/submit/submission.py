"""The objects of one job, and the order in which they are made."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Mapping

import attrs

from trainctl import Plan, Progress, Ref, TrainctlError
from trainctl_k8s.client.api import Api, ApiError
from trainctl_k8s.client.kinds import CONFIG_MAP, SECRET, Json, Kind, dig
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.merge import merged
from trainctl_k8s.manifests.payload import Payload, secret, stated_secrets
from trainctl_k8s.run.handle import Handle, owner_reference
from trainctl_k8s.run.kueue import queue_of

Part = tuple[Kind, Json]

NOT_YET_SEEN = re.compile(r"must be created before|runtime '\S+' not found")
"""How Trainer's webhook, and Kueue's, say that their cache lacks an object."""

_MOST_APPLIED = 250 * 1024
"""A plain `kubectl apply` copies each object into its annotations, which hold 256 KiB."""
_MULTIKUEUE = "kueue.x-k8s.io/multikueue"


@attrs.frozen(kw_only=True)
class Workload:
    """The objects that a scheduler makes of a pod template."""

    top: Json
    before: tuple[Part, ...] = ()
    """Objects that must exist when `top` is admitted. It becomes their owner afterwards."""
    after: tuple[Part, ...] = ()
    warnings: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Submission:
    """The objects of one job, ready to be shown or sent."""

    plan: Plan
    ref: Ref
    kind: Kind
    workload: Workload
    template: Json
    payload: Payload
    counts_starts: bool
    policy: tuple[str, ...]
    """Where the top object keeps `suspend` and `managedBy`."""
    reader: Json | None
    """The pod template of the mover that reads the output folder."""
    uploader: Json | None
    """The pod template of the mover that takes the code to `workdir_claim`."""

    def owned(self, secrets: Mapping[str, str] | None) -> list[Part]:
        """What is made after the job. With no `secrets`, it is only fit to be shown."""
        filled = secrets is not None
        maps = self.payload.config_maps(self.ref, counts_starts=self.counts_starts, filled=filled)
        files = [(CONFIG_MAP, body) for body in maps]
        return [*self.workload.after, (SECRET, secret(self.plan, secrets)), *files]

    def shown(self) -> list[Part]:
        return [*self.workload.before, (self.kind, self.workload.top), *self.owned(None)]

    def claims(self) -> list[str]:
        volumes = self.template["spec"]["volumes"]
        return [name for v in volumes if (name := dig(v, "persistentVolumeClaim", "claimName"))]

    def elsewhere(self, admitted: Json) -> str | None:
        """The objection to a job that admission has handed to another cluster."""
        if dig(admitted, *self.policy, "managedBy") != _MULTIKUEUE:
            return None
        return (
            f"the queue {queue_of(admitted)} is a MultiKueue queue, which copies a job to another "
            "cluster without its ConfigMap and Secret. Set the options context and queue to one "
            "of its worker clusters"
        )

    def text(self) -> str:
        import yaml

        class Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
            """YAML's writer, which spells a repeated value out."""

            def ignore_aliases(self, data: object) -> bool:
                return True

        def represent(dumper: Dumper, text: str) -> object:
            style = "|" if "\n" in text else "'" if _is_ambiguous(text) else None
            return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)

        Dumper.add_representer(str, represent)
        head = "# For reading: the agent, the code and the Secret's values are left out.\n"
        if self.uploader:
            head += "# A data mover first takes the code to workdir_claim.\n"
        objects = [body for _, body in self.shown()]
        if self.payload.is_complete:
            parts = (*self.workload.before, *self.owned(stated_secrets(self.plan)))
            objects = [*(body for _, body in parts), self.workload.top]
            is_large = any(len(json.dumps(body)) > _MOST_APPLIED for body in objects)
            head = f"# Run {self.plan.run_id}: kubectl apply {'--server-side ' * is_large}-f FILE\n"
        return head + yaml.dump_all(objects, Dumper=Dumper, sort_keys=False, width=1 << 20)

    def send(self, job: Handle, secrets: Mapping[str, str], progress: Progress) -> None:
        api, known = job.api, self.plan.site.facts.get("claims")
        if known is not None and (missing := [c for c in self.claims() if c not in known]):
            raise TrainctlError(
                f"there is no claim {missing[0]} in the namespace {api.namespace}; "
                f"it has: {', '.join(known) or 'none'}"
            )
        owned = self.owned(secrets)
        if self.uploader:
            from trainctl_k8s.mover.session import Mover

            with Mover(api, self.uploader, job.address.stuck_timeout) as mover:
                mover.upload(self.payload.staged, names.SHARED_BLOBS, progress, self.plan.run_id)
        try:
            for kind, body in self.workload.before:
                api.create(kind, body)
            top = self._create_top(api)
            if objection := self.elsewhere(top):
                raise TrainctlError(objection)
            ownership = {"metadata": {"ownerReferences": [owner_reference(self.kind, top)]}}
            for kind, body in self.workload.before:
                api.patch(kind, body["metadata"]["name"], ownership)
            # No pod runs before the ConfigMap, which comes last, so by then all has an owner.
            for kind, body in owned:
                api.create(kind, merged(body, ownership))
        except BaseException:
            with contextlib.suppress(TrainctlError):
                job.remove(None)
            raise
        job.leave_event("submitted", "Submitted", "Submitted by trainctl", self.workload.top, {})

    def _create_top(self, api: Api) -> Json:
        # A webhook looks for the objects just made in a cache, which may lag.
        for pause in (0.2, 0.5, 1, 2, 4) if self.workload.before else ():
            try:
                return api.create(self.kind, self.workload.top)
            except ApiError as error:
                if not NOT_YET_SEEN.search(error.said):
                    raise
            time.sleep(pause)
        return api.create(self.kind, self.workload.top)


def _is_ambiguous(text: str) -> bool:
    """kubectl reads `y` as true and `1e5` as a number, where PyYAML sees text."""
    return text.lower() in ("y", "n") or (text[:1] in "0123456789+-." and text[:2] != "--")
