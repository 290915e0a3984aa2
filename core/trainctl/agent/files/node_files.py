"""All that one member puts on its disk and in the output folder, from its start to its exit."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil

from ..logs.secrets import Masker
from ..logs.spool import Spool
from ..protocol.control import Member, Past
from ..protocol.failures import FaultError, cannot_run
from ..protocol.plan import Plan
from ..protocol.verdicts import Verdict
from .artifacts import Artifacts
from .former_folders import FormerFolders
from .history import History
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
        os.makedirs(scratch, mode=0o700)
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
        try:
            self.storage.call(lambda: self.workspace.unpack(blobs), bulk=True)
        except (OSError, PackError) as error:
            raise self._cannot("set up the code", error) from error

    def watch_for_strays(self) -> None:
        if self._plan.packs is not None:
            self._strays.watch()

    def restore_former_folders(self, attempt: int) -> None:
        with contextlib.suppress(StalledError):
            self.storage.call(lambda: self.former.restore(attempt), bulk=True)

    def rescue_strays(self) -> None:
        """Also the last use of the storage before the verdict, which is to name one that stalls."""
        root, strays = self.workspace.root, self._strays.finish()
        try:
            self.storage.call(lambda: self.artifacts.rescue(root, strays), bulk=True)
        except StalledError as error:
            if strays:
                self._spool.note(f"what the job wrote outside `persist` stays in {root}: {error}")

    def clean_up(self, *, all_ended: bool) -> None:
        """Leave the logs among the artifacts, and remove what is only a copy."""
        self.storage.settle()
        with contextlib.suppress(StalledError):
            self.storage.call(self.artifacts.copy_logs, bulk=True)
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
        self._strays.remove_environments()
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
