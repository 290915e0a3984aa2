"""Reaching a run's output folder, and what the run has stored of itself."""

from __future__ import annotations

import functools
import json
import posixpath
from collections.abc import Mapping
from typing import Any

from trainctl.agent.files.blobs import Blobs
from trainctl.agent.protocol.layout import RunFolder
from trainctl.errors import TrainctlError, UsageError
from trainctl.home import state_home
from trainctl.runs.channel import Channel
from trainctl.runs.tracker import Tracker
from trainctl.snapshot import Blob, Snapshot
from trainctl.snapshot.store import private_folder, reuse
from trainctl.snapshot.take import snapshot_id

Description = Mapping[str, Any]
_WHOLE = 1 << 62


def open_output(run: Tracker, node: int | None = None) -> Channel:
    """Where its scheduler finds it, or else on a node of the live job."""
    info = run.info
    if node is not None:
        run.require_running("reaching one node's files", node)
        return run.visit(node)
    execute = functools.partial(run.scheduler.python_at_output, run.record.ref, info.output_dir)
    channel = Channel.to_output(f"run {info.id}", execute)
    try:
        if channel.call("exists", "."):
            return channel
        channel.close()
        raise UsageError(
            f"the output folder of run {info.id}, {info.output_dir}, is not there. "
            "The run may not have started, or the folder has been removed."
        )
    except TrainctlError:
        if run.look().state != "running":
            raise
    return run.visit()


def description_of(run: Tracker) -> Description:
    """That of the code and recipe which it ran last."""
    record = run.record
    if record.description:
        code = run.look().code if record.updates else None
        return (record.updates or {}).get(code[-1].plan if code else "", record.description)
    if not run.records:
        with open_output(run) as channel:
            wanted = [(RunFolder("", run.info.id).description, 0, _WHOLE)]
            if text := b"".join(data for _, data in channel.messages("send", wanted)):
                return dict(json.loads(text))
    raise UsageError(
        f"run {run.info.id} has not kept its recipe: it never started, or an older trainctl "
        "started it. `trainctl run --resume` goes on in its folder with the recipe as it is now."
    )


def snapshot_of(run: Tracker, description: Description) -> Snapshot | None:
    """From this machine's store, or else from the copy that the run left on lasting storage."""
    if (digests := description["snapshot"]) is None:
        return None
    folder = private_folder(state_home(), "blobs")
    store = Blobs([str(folder)])

    def stored(digest: str) -> Blob | None:
        return (
            reuse(folder, digest, (folder / digest).stat().st_size) if store.find(digest) else None
        )

    packs = {digest: stored(digest) for digest in digests}
    missing = [digest for digest, pack in packs.items() if not pack]
    if missing:
        try:
            _fetch(run, description.get("snapshots_dir"), missing, store)
        except (TrainctlError, OSError) as error:
            raise UsageError(
                f"the snapshot of run {run.info.id} is gone: this machine lacks "
                f"{len(missing)} of its {len(packs)} packs, and {error}. Check out "
                f"{description['info']['commit'] or 'its code'}, and use `trainctl run`."
            ) from error
    blobs = tuple(filter(None, (packs[digest] or stored(digest) for digest in digests)))
    info, size = description["info"], sum(blob.size for blob in blobs)
    return Snapshot(snapshot_id(blobs), blobs, 0, size, commit=info["commit"], dirty=info["dirty"])


def _fetch(run: Tracker, folder: str | None, digests: list[str], store: Blobs) -> None:
    if not folder:
        raise TrainctlError("the run kept no copy")
    with open_output(run) as channel:
        for digest in digests:
            if not channel.call("exists", path := posixpath.join(folder, digest)):
                raise TrainctlError(f"so does {folder}")
            store.add(digest, (data for _, data in channel.messages("send", [(path, 0, _WHOLE)])))
