"""Running an earlier run again, and saying where a run that resumes it differs."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from trainctl.actions.comparing import differences, listed, under
from trainctl.actions.files import description_of, snapshot_of
from trainctl.actions.starting import refuse_masks, start, written_of
from trainctl.agent.files.packs import unpack
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.fields import LocalPath
from trainctl.model.plan import Plan
from trainctl.planning.resolve.job import Resolved
from trainctl.runs.catalog import Catalog
from trainctl.runs.launch import Client
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress
from trainctl.snapshot import Snapshot

_SAID_ELSEWHERE = ("code", "backend", "target")


def rerun(
    earlier: Tracker,
    catalog: Catalog,
    progress: Progress,
    *,
    args: Sequence[Any] = (),
    set: Mapping[str, Any] | None = None,
    resume: bool = False,
    hold: Tracker | None = None,
    debug: bool = False,
    client: Client | None = None,
) -> Tracker:
    """The target is read as it is now, so that a colleague's own login and folders apply."""
    if earlier.info.is_hold:
        raise UsageError(f"{earlier.info.id} is a hold; `trainctl hold` makes another")
    described = description_of(earlier)
    own, place = written_of(earlier, described), catalog.place
    changes = own._replace(
        backend=place.backend,
        target=place.target,
        options=place.options or {},
        set=set or {},
        args=(*own.args, *args),
    )
    written, snapshot = changes.over(own), snapshot_of(earlier, described)

    def review(plan: Plan) -> None:
        refuse_masks(earlier, described, plan)
        asked = [*changes.set, *(f"options.{name}" for name in changes.options), "args"]
        found = differences(described, plan.description)
        if unasked := [each for each in found if not under(each.key, [*asked, *_SAID_ELSEWHERE])]:
            catalog.warn(
                f"the target now gives other settings than run {earlier.info.id} had:"
                + listed(unasked)
            )

    with contextlib.ExitStack() as stack:
        return start(
            written,
            catalog,
            progress,
            hold=hold,
            resumed=earlier if resume else None,
            debug=debug,
            snapshot=snapshot,
            adjust=lambda resolved: stack.enter_context(_reading_from(snapshot, resolved)),
            review=review,
            client=client,
        )


def warn_of_differences(earlier: Tracker, plan: Plan, catalog: Catalog) -> None:
    """`run --resume` would otherwise train on with other settings, in silence."""
    try:
        found = differences(description_of(earlier), plan.description)
    except TrainctlError:  # It kept no description.
        return
    if found := [each for each in found if not under(each.key, _SAID_ELSEWHERE)]:
        catalog.warn(
            f"this run differs from {earlier.info.id}, whose folder it goes on in:"
            + listed(found)
            + f"\n`trainctl rerun --resume {earlier.info.id}` goes on exactly as that one ran."
        )


@contextlib.contextmanager
def _reading_from(snapshot: Snapshot | None, resolved: Resolved) -> Iterator[Resolved]:
    """Planning reads a uv project's files, which must be those of the snapshot."""
    code, activate = resolved.job.code, resolved.job.activate
    if not (snapshot and code and code.path and activate and activate.uv):
        yield resolved
        return
    with tempfile.TemporaryDirectory(prefix="trainctl-code-") as folder:
        for pack in snapshot.packs:
            unpack(str(pack.path), pack.digest, folder)
        yield resolved.with_keys(code=attrs.evolve(code, path=LocalPath(folder), overlay=()))
