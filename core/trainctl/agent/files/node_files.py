"""All that one member puts on its disk and in the output folder, from its start to its exit."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import threading
from typing import Sequence

from .. import threads
from ..logs.secrets import Masker
from ..logs.spool import Spool
from ..protocol.control import Member, Past
from ..protocol.failures import FaultError, cannot_run
from ..protocol.plan import Plan
from ..protocol.verdicts import Verdict
from .artifacts import Artifacts
from .blobs import keep_copies
from .former_folders import FormerFolders
from .history import History
from .leftovers import discard, set_aside, take_back
from .memo import Memo
from .packs import PackError
from .shared_folders import make_shared_folder
from .storage import StalledError, Storage
from .strays import Strays
from .workspace import Workspace


class NodeFiles:
    """A member's code, scratch folder and artifacts. No method waits for storage for ever."""

    def __init__(
        self,
        plan: Plan,
        member: Member,
        scratch: str,
        storage: Storage,
        spool: Spool,
        masker: Masker,
        *,
        in_hold: bool,
    ) -> None:
        self._plan = plan
        self._member = member
        self._scratch = scratch
        self._spool = spool
        self.storage = storage
        self.history = History(plan)
        self.workspace = Workspace(plan, os.path.join(os.path.dirname(scratch), "code"))
        self.former = FormerFolders(plan, self.workspace.cwd, spool.note)
        self._strays = Strays(self.workspace.root, spool.note)
        self.artifacts = Artifacts(plan, member, spool, masker)
        self.jobs_scratch = os.path.join(scratch, "job")
        """Apart from the agent's own, as the job may empty it."""
        self.memo = Memo(self.workspace.root) if in_hold else None
        self._packs: Sequence[str] = ()
        self._keeping = threading.Lock()
        self._carried: list[tuple[str, list[str], int]] = []
        """Folders in which earlier Plans' workers left files: their paths, and the attempt."""
        self._last_attempt = 0
        os.makedirs(scratch, mode=0o700, exist_ok=in_hold)
        os.mkdir(self.jobs_scratch)

    def past(self, suspended: str | None) -> Past:
        try:
            self.storage.call(self._make_output_root)
            return self.storage.call(lambda: self.history.past(self._member.requeues, suspended))
        except StalledError as error:
            raise self._cannot("read the run's history", error) from error

    def success(self) -> Verdict | None:
        with contextlib.suppress(StalledError):
            return self.storage.call(self.history.success)
        return None

    def set_up(self, plan_text: bytes, blobs: str) -> None:
        for variable, path in self._plan.mounts.items():
            self._require_mount(variable, path)
        try:
            self.storage.call(self._make_output_root)
            self.storage.call(lambda: self.artifacts.begin(plan_text))
        except OSError as error:
            action = f"write to the output folder {self._plan.output_dir}"
            advice = "Set `output_root` to a place that the job may write to."
            raise self._cannot(action, error, advice) from error
        if self.memo and self._plan.packs is not None:
            self.memo.sweep({step.name for step in self._plan.steps if step.remembered})
        self._unpack([os.path.join(blobs, digest) for digest in self._plan.packs or ()])
        if self.memo:
            self.memo.copies = self.workspace.copies
            self.memo.save()

    def switch_to(self, plan: Plan, packs: Sequence[str]) -> None:
        """Begin with empty folders. The workers' own files return after the steps."""
        shutil.rmtree(self.jobs_scratch, ignore_errors=True)
        os.makedirs(self.jobs_scratch, exist_ok=True)
        old, root = self.workspace, self.workspace.root
        if plan.packs is not None:
            old.unlink_persisted(True)
            strays, aside = self._strays.finish(), set_aside(root)
            discard(aside, old.copies)
            self._carried.append((aside, strays, self._last_attempt))
            self.workspace = Workspace(plan, root)
        self._plan, self._strays = plan, Strays(root, self._spool.note)
        self.history = self.history.of(plan)
        self._unpack(packs)
        if self.memo:
            self.memo.steps, self.memo.copies = {}, self.workspace.copies
            self.memo.save()

    def _unpack(self, packs: Sequence[str]) -> None:
        try:
            self.storage.call(lambda: self.workspace.unpack(packs), bulk=True)
        except (OSError, PackError) as error:
            raise self._cannot("set up the code", error) from error
        self._packs = packs

    def share_code(self) -> None:
        """Member 0's part. Nothing waits for it until the end."""
        if self._plan.snapshots_dir:
            threads.start(self._keep_packs)

    def _keep_packs(self) -> None:
        with self._keeping, contextlib.suppress(OSError):
            if self._plan.snapshots_dir and self._packs and self._member.index == 0:
                keep_copies(self._packs, self._plan.snapshots_dir)

    def watch_for_strays(self) -> None:
        if self._plan.packs is not None:
            self._strays.watch()
        carried, self._carried = self._carried, []
        for aside, paths, attempt in carried:
            if left := take_back(aside, self.workspace.root, paths):
                self._spool.note(f"the update has put a file of its own in the place of {left[0]}")
                self._rescue(aside, left, attempt)
            discard(aside, {})

    def begin_attempt(self, attempt: int) -> None:
        self._last_attempt = attempt
        if self._plan.persist and self._plan.packs is not None:
            with contextlib.suppress(StalledError):
                self.storage.call(lambda: self.former.restore(attempt), bulk=True)

    def rescue_strays(self) -> None:
        """Also the last use of the storage before the verdict, which is to name one that stalls."""
        for earlier in self._carried:
            self._rescue(*earlier)
        self._rescue(self.workspace.root, self._strays.finish(), self._spool.attempt)

    def _rescue(self, root: str, strays: list[str], attempt: int) -> None:
        try:
            self.storage.call(lambda: self.artifacts.rescue(root, strays, attempt), bulk=True)
        except StalledError as error:
            if strays:
                self._spool.note(f"what the job wrote outside `persist` stays in {root}: {error}")

    def clean_up(self, *, all_ended: bool) -> None:
        """Leave the logs among the artifacts, and remove what is only a copy."""
        self.storage.settle()
        with contextlib.suppress(StalledError):
            self.storage.call(self.artifacts.copy_logs, bulk=True)
            self.storage.call(self._keep_packs, bulk=True)
        with contextlib.suppress(StalledError):  # The job may have left links to the storage.
            self.storage.call(lambda: self._tidy(all_ended), bulk=True)
        shutil.rmtree(self._scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(self._scratch))

    def _make_output_root(self) -> None:
        root, own = os.path.split(self._plan.output_dir)
        if own == self._plan.run_id:
            make_shared_folder(root)

    def _tidy(self, all_ended: bool) -> None:
        if not self._plan.persist or self._plan.packs is None or self.former.release():
            self.former.tidy()
            self.workspace.unlink_persisted(all_ended)
        if not self.memo:  # In a hold, the next run sees to that.
            self.workspace.tidy()

    def _require_mount(self, variable: str, path: str) -> None:
        try:
            if self.storage.call(lambda: os.path.exists(path)):
                return
            trouble = "has no"
        except StalledError:
            trouble = "gets no answer from the storage of"
        index = self._member.index
        message = f"node {index} {trouble} {path}, which is ${variable}"
        raise cannot_run(index, message, "Bind the mount to a path that every node sees.")

    def _cannot(self, action: str, error: Exception, advice: str = "") -> FaultError:
        index = self._member.index
        message = f"node {index} cannot {action}: {error}"
        return cannot_run(index, message, advice_on(error) or advice)


def advice_on(error: Exception) -> str:
    """For storage that is full or does not answer, and for a limit that is too low."""
    cause = error.__cause__ if isinstance(error, PackError) else error
    if isinstance(cause, StalledError):
        return "Check that storage, and run again when it answers."
    if isinstance(cause, OSError) and cause.errno == errno.EMFILE:
        return "Raise the limit on open files, `ulimit -n`."
    full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
    return "The disk is full: free some space, or use a larger one." if full else ""
