"""What finds a job again, in a record, in an annotation and beside its artifacts."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from trainctl import Ref, RunInfo, TrainctlError
from trainctl_k8s.client.api import Api
from trainctl_k8s.client.kinds import Json, dig
from trainctl_k8s.manifests import names

# All of an object's annotations must fit in 256 KiB.
_LONGEST_COMMAND = 32 << 10


class DamagedRefError(TrainctlError):
    """A ref that lacks a field, or has one of the wrong kind."""


@attrs.frozen(kw_only=True)
class Address:
    """The `Ref` of a job. A new field needs a default, so that older refs still open."""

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
    index: str | None = None
    """The folder, which that mover also sees, in which the run can be found by its id."""
    least: int | None = None
    """The fewest of its `nodes` with which it runs, if it can do without some."""

    @staticmethod
    def of(ref: Ref) -> Address:
        if not isinstance(ref, Mapping):
            raise _damaged("is not a map")
        fields = attrs.fields_dict(Address)
        for name, field in fields.items():
            if name not in ref and field.default is attrs.NOTHING:
                raise _damaged(f"lacks the field `{name}`")
            if name in ref and not _fits(ref[name], _SHAPES[name]):
                raise _damaged(f"has a value in `{name}` that cannot be right")
        return Address(**{name: ref[name] for name in fields if name in ref})


_NAMED = {"name": str}
_MOVER = {
    "metadata": {"labels": dict},
    "spec": {
        "containers": [{**_NAMED, "volumeMounts": [{**_NAMED, "mountPath": str}]}],
        "volumes": [_NAMED],
    },
}
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(("context", "server", "namespace", "artifacts", "index"), (str, type(None))),
    **dict.fromkeys(("name", "run_id"), str),
    **dict.fromkeys(("nodes", "requeues"), int),
    **dict.fromkeys(("stuck_timeout", "start_timeout"), (int, float)),
    "least": (int, type(None)),
    "gang_restarts": bool,
    "parts": [[str, str, str, str]],
    "mover": (_MOVER, type(None)),
}


def _fits(value: Any, shape: Any) -> bool:
    """A tuple holds alternatives. A list of one shape takes any number of items but none."""
    if isinstance(shape, tuple):
        return any(_fits(value, alternative) for alternative in shape)
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(_fits(value.get(k), s) for k, s in shape.items())
    if not isinstance(shape, list):
        return isinstance(value, shape)
    if not isinstance(value, list | tuple) or not value:
        return False
    return len(shape) in (1, len(value)) and all(_fits(item, shape[0]) for item in value)


def _damaged(fault: str) -> DamagedRefError:
    return DamagedRefError(
        f"the run's record is damaged: its ref {fault}. Remove the record; "
        "a run that the cluster still knows can then be found with --target or --backend"
    )


def run_annotation(info: RunInfo, address: Address) -> Json:
    """What another machine needs to find the run."""
    if len(json.dumps(info.command)) > _LONGEST_COMMAND:
        info = attrs.evolve(info, command=None)
    found = {"info": info.to_json(), "ref": attrs.asdict(address)}
    return {names.RUN_ANNOTATION: json.dumps(found)}


def run_annotation_on(item: Json | None) -> str | None:
    text: str | None = dig(item, "metadata", "annotations", names.RUN_ANNOTATION)
    return text


def described_run(
    api: Api, text: str | bytes | None, **known: str
) -> tuple[RunInfo, Address] | None:
    """The run of an annotation or a stored description, as this client reaches it."""
    connection = api.connection
    here = {"context": connection.context, "server": connection.server, "namespace": api.namespace}
    try:
        found = json.loads(text or "")
        return RunInfo.from_json(found["info"]), Address.of({**found["ref"], **here, **known})
    except (TypeError, ValueError, KeyError, AttributeError, DamagedRefError):
        return None
