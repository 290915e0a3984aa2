"""Having Slurm hold a job back: until another run has succeeded, or for its turn in a sweep."""

from __future__ import annotations

from collections.abc import Mapping
from shlex import join

from trainctl import Plan
from trainctl_slurm.options import SlurmOptions, SlurmPiece, omitted
from trainctl_slurm.shared_record import shared_folder

Earlier = Mapping[str, str]
"""The `run`, `job` and `folder` of the run that must succeed first."""


def can_wait(plan: Plan) -> bool:
    options = plan.options.of(SlurmOptions)
    pieces = [word for piece in plan.pieces_of(SlurmPiece) for word in piece.sbatch_args]
    needed = {"dependency": "-d", **({"job-name": "-J"} if plan.turn else {})}
    raw = [word.partition("=")[0] for word in (*pieces, *options.sbatch_args)]
    is_overridden = any(
        word.startswith(short) or (len(word) > 2 and f"--{name}".startswith(word))
        for name, short in needed.items()
        for word in raw
    )
    return (
        not is_overridden
        and not omitted(options) & needed.keys()
        and "?" not in (options.dependency or "")  # Slurm cannot mix "or" with "and".
        and (not plan.after or bool(plan.after.ref.get("job")))
    )


def earlier_of(plan: Plan) -> Earlier | None:
    if not (after := plan.after) or not can_wait(plan):
        return None
    return {"run": after.info.id, "job": after.ref["job"], "folder": after.ref["folder"]}


def waiting_flags(plan: Plan) -> dict[str, str]:
    """A sweep's runs take turns in `limit` lanes. Jobs of one name are a lane, for `singleton`."""
    flags, conditions = {}, []
    if earlier := earlier_of(plan):
        conditions.append(f"afterok:{earlier['job']}")
        flags["kill-on-invalid-dep"] = "yes"
    if turn := plan.turn:
        conditions.append("singleton")
        flags["job-name"] = f"sweep-{turn.sweep}-{len(turn.ahead) % turn.limit}"
    if conditions:
        own = plan.options.of(SlurmOptions).dependency
        flags["dependency"] = ",".join(filter(None, (own, *conditions)))
    return flags


def outcome_files(earlier: Earlier) -> str:
    """Words of bash: where its agents' outcome is, for its owner and for others."""
    folder = earlier["folder"]
    return join(f"{each}/outcome" for each in (folder, shared_folder(folder)))
