"""The objects that pieces add to a job."""

from __future__ import annotations

from trainctl import Plan
from trainctl_k8s.client.kinds import Json, Kind
from trainctl_k8s.manifests import names
from trainctl_k8s.manifests.merge import merged, plain
from trainctl_k8s.manifests.pieces import OwnedObject


def owned_objects(plan: Plan) -> list[tuple[Kind, Json]]:
    latest = {(piece.kind, piece.name): piece for piece in plan.pieces_of(OwnedObject)}
    return [(piece.kind, _manifest(plan, piece)) for piece in latest.values()]


def _manifest(plan: Plan, piece: OwnedObject) -> Json:
    own = piece.kind.new(names.metadata(plan, f"-{piece.name}"))
    manifest: Json = merged({**own, **plain(piece.fields)}, own)
    return manifest
