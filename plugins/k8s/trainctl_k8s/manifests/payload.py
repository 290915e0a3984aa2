"""What travels with a job: ConfigMaps of the plan, the agent and small code; and a Secret."""

from __future__ import annotations

import base64
import gzip
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import attrs

from trainctl import Blob, Plan, Ref, UsageError
from trainctl_k8s.client.kinds import CONFIG_MAP, SECRET, Json
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.options import KubernetesOptions
from trainctl_k8s.manifests.pieces import KubernetesPiece

PLAN_KEY = "plan.json"
REF_KEY = "ref.json"
RESTARTS_KEY = "restarts.py"

_AGENT_KEY = Path(names.AGENT).name
_CAPACITY = 1000 * 1024  # of 1 MiB; the rest is for the ref and restarts.py
_LONGEST_PLAIN_PLAN = 128 * 1024


@attrs.frozen
class Complete(KubernetesPiece):
    """The mark of a job whose objects kubectl is to apply."""


class Payload:
    """The files that a job needs. Code goes in a ConfigMap if it fits, else to the claim."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        text = plan.to_json().encode()
        self._zipped = len(text) > _LONGEST_PLAIN_PLAN
        self._plan_file = gzip.compress(text, mtime=0) if self._zipped else text
        room = _CAPACITY - len(self._plan_file)
        if room < 0:
            raise UsageError(
                "the recipe's scripts and variables are too large for a ConfigMap; "
                "move the long ones into files of the code"
            )
        packs = list({blob.digest: blob for blob in plan.blobs if blob != plan.agent}.values())
        size = sum(blob.size for blob in packs)
        self.is_complete = bool(plan.pieces_of(Complete))
        if size > room and self.is_complete:
            raise UsageError(
                f"the code is {size // 1024:,} KiB packed, and the objects can hold only "
                f"{room // 1024:,} KiB. List what the job does not need in .trainctlignore, or put "
                "the code in the image and set `code: none`"
            )
        if size > room and not plan.options.of(KubernetesOptions).workdir_claim:
            raise UsageError(
                f"the code is {size // 1024:,} KiB packed, and only {room // 1024:,} KiB can "
                "travel with a job. Set the option workdir_claim to a ReadWriteMany claim, or list "
                "what the job does not need in .trainctlignore"
            )
        self.staged: list[Blob] = packs if size > room else []
        self._inline = [] if self.staged else packs
        name = names.job_name(plan)
        # Each further object is one more request before any pod can start.
        fits = plan.agent.size + sum(blob.size for blob in self._inline) <= room
        self.config_map_names = [name] if fits and not self.is_complete else [f"{name}-agent", name]
        """The first holds the agent, and the last all the rest."""

    @property
    def blobs_dir(self) -> str:
        return names.SHARED_BLOBS if self.staged else names.JOB_DIR

    @property
    def volume_source(self) -> Json:
        sources: list[Json] = [{"configMap": {"name": name}} for name in self.config_map_names]
        if not self._plan.output_lasts:
            note = suspension_note(names.job_name(self._plan))
            sources.append({"configMap": {"name": note, "optional": True}})
        return sources[0] if len(sources) == 1 else {"projected": {"sources": sources}}

    def config_maps(self, ref: Ref, *, counts_starts: bool, filled: bool) -> list[Json]:
        """Unless `filled`, the code is named but empty, and the agent is one that only fails."""
        maps = [
            CONFIG_MAP.new(
                {**names.metadata(self._plan), "name": name}, immutable=True, data={}, binaryData={}
            )
            for name in self.config_map_names
        ]
        if filled:
            maps[0]["binaryData"][_AGENT_KEY] = _encoded(self._plan.agent.path.read_bytes())
        else:
            maps[0]["data"][_AGENT_KEY] = pod_program("for_reading.py")
        text, binary = maps[-1]["data"], maps[-1]["binaryData"]
        for blob in self._inline:
            binary[blob.digest] = _encoded(blob.path.read_bytes()) if filled else ""
        if self._zipped:
            binary[PLAN_KEY] = _encoded(self._plan_file)
        else:
            text[PLAN_KEY] = self._plan_file.decode()
        text[REF_KEY] = json.dumps(ref)
        if counts_starts:
            text[RESTARTS_KEY] = pod_program(RESTARTS_KEY)
        return maps


def suspension_note(job_name: str) -> str:
    """The ConfigMap in which a client leaves the last event of a suspended job."""
    return f"{job_name}-suspended"


def secret(plan: Plan, values: Mapping[str, str] | None) -> Json:
    """With no `values`, the secrets are named but empty."""
    if values is None:
        own = [secret.name for secret in plan.job.secrets if not secret.secret]
        values = dict.fromkeys([*own, "TRAINCTL_TOKEN"], "")
    data = {name: _encoded(text.encode(errors="surrogateescape")) for name, text in values.items()}
    return SECRET.new(names.metadata(plan), immutable=True, data=data)


def stated_secrets(plan: Plan) -> dict[str, str]:
    """For complete objects: no value of the user's, and a token that follows from the plan."""
    own = [secret.name for secret in plan.job.secrets if not secret.secret]
    token = hashlib.sha256(b"token" + plan.to_json().encode()).hexdigest()
    return {**dict.fromkeys(own, ""), "TRAINCTL_TOKEN": token}


def pod_program(name: str) -> str:
    return (Path(__file__).parent.parent / "in_pod" / name).read_text()


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
