"""The scheduler protocol: get one agent running on each node, and say what became of them.

docs/plugins.md gives the agent's command line and exit codes.
"""

from __future__ import annotations

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import attrs

from trainctl.errors import TrainctlError, UsageError
from trainctl.model.leftovers import Cleaning, Leftover
from trainctl.model.status import Event, Failure, RunInfo

if TYPE_CHECKING:  # `ls` and `status` start sooner without them.
    from trainctl.model.job import Job
    from trainctl.model.machine import Machine, Options
    from trainctl.model.plan import Plan, Site

Ref = Mapping[str, Any]
"""JSON that finds a job again. It is stored in the run's record, so it holds no secret."""

Progress = Callable[[str, int, int], None]
"""Called with what is being sent, the bytes done and the bytes in all."""

Streams = tuple[int, int, int]
"""The descriptors of a command's input, output and errors. They stay the caller's to close."""

AGENT_PYTHON_FLAGS = ("-I", "-S", "-X", "utf8")


@attrs.frozen(kw_only=True)
class Request:
    """What `submit` will send."""

    text: str
    """What `trainctl render` prints."""
    ref: Ref
    """Recorded before `submit`, so that the job of a client killed half way can be found."""
    data: Any = None
    warnings: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Observation:
    """The facts that a scheduler has about a job, from which trainctl decides the result.

    A run succeeds only by a verdict among `events`.
    """

    state: Literal["pending", "running", "ended"]
    """`ended` means that nothing of the job runs, and nothing will be requeued."""
    reason: str = ""
    events: Sequence[Event] = ()
    """The agents' events that are at hand: once ended, at least the verdict if there is one."""
    requeues: int = 0
    cancelled: bool = False
    failure: Failure | None = None
    """A cause that the agents cannot know: an image, a lost node, the time limit, memory."""
    requeue_causes: Mapping[int, Failure] | None = attrs.field(default=None, hash=False)
    """The like for each requeue, by the count of requeues before it."""
    job_id: str | None = None
    """The scheduler's own name for the job."""
    hosts: Sequence[str | None] | None = None
    """The host of each node since the last requeue; None for one that is not known."""
    forgotten: bool = False
    """The scheduler no longer has the job, and nobody is known to have cancelled it."""
    needs_tending: bool = False
    """`Scheduler.tend` has something to do."""

    cancelled_by: str | None = None
    """The `login_name` of whoever cancelled it, where `cancel` has left that with the job."""
    partial: bool = False
    """`observe_many` left out details that `observe` would read, so no result is kept."""
    why_cancelled: str = ""
    """Where no person did it, as when the run that it waited for did not succeed."""


@attrs.frozen
class Finding:
    """One line of `trainctl doctor`."""

    name: str
    level: Literal["ok", "warning", "error"]
    detail: str = ""


class LogReader(Protocol):
    """A source that gives each line of the agents' logs once, whole and in the spool's format."""

    def poll(self) -> bytes:
        """The lines that are new, without waiting for any."""

    def drain(self) -> Iterator[bytes]:
        """Every line written so far that has not been given."""

    def close(self) -> None: ...


class Scheduler(ABC):
    """A way to run one agent on each of a job's nodes.

    Methods raise TrainctlError, or UnreachableError where asking again may work.
    """

    name: ClassVar[str]
    family: ClassVar[str]
    """Schedulers of one family understand the same `Piece` classes."""
    options: ClassVar[type | None] = None
    plugins: ClassVar[tuple[str, ...]] = ()
    """Plugins whose hooks apply, besides the one that registers it."""
    poll_interval: ClassVar[float] = 2.0
    """Seconds between calls of `observe`. They are closer together once a verdict is logged."""
    stops_on_interrupt: ClassVar[bool] = False
    """Ctrl-C cancels the run instead of leaving it."""
    takes_spares: ClassVar[bool] = False
    """It starts `job.members` agents, and where the job is `elastic`, lets all but node 0 die."""

    @abstractmethod
    def site(self, job: Job, machine: Machine, options: Options, *, offline: bool) -> Site:
        """Describe the place. Offline, contact nothing and use marked placeholders."""

    @abstractmethod
    def render(self, plan: Plan) -> Request:
        """Pure. Raises UsageError for a plan that this scheduler cannot run."""

    def render_complete(self, plan: Plan) -> Request:
        """Pure. Its text starts the job when another program sends it, and has no user's secret."""
        raise UsageError(
            f"a job of the {self.name} scheduler needs files that only `trainctl run` puts in "
            "place; --complete is for Kubernetes"
        )

    @abstractmethod
    def submit(
        self, plan: Plan, request: Request, secrets: Mapping[str, str], progress: Progress
    ) -> Ref:
        """Stage `plan.blobs`, store `secrets` (the run's token is one) and start the job.

        If it raises, no job may be left behind.
        """

    @abstractmethod
    def observe(self, ref: Ref) -> Observation:
        """Read the job, and change nothing: it may be someone else's."""

    def observe_many(self, refs: Sequence[Ref]) -> Sequence[Observation | TrainctlError | None]:
        """For a listing: read these jobs with a few requests in all, and answer for each.

        None leaves a job to `observe`.
        """
        return [None] * len(refs)

    def await_end(self, ref: Ref, seconds: float) -> bool:
        """Pause between two looks. Where the job's end can be felt, return True as it comes."""
        time.sleep(seconds)
        return False

    def tend(self, ref: Ref) -> None:  # noqa: B027 (optional)
        """Do what only a client can, such as ending a job that cannot go on.

        It is called after an observation with `needs_tending` or a submission that broke off,
        and only by a command about one run, of which this user has the record.
        """

    @abstractmethod
    def logs(self, ref: Ref, nodes: Sequence[int] | None, *, follow: bool) -> LogReader:
        """With `nodes` None: all of them, or when following a large job, those that matter."""

    @abstractmethod
    def cancel(self, ref: Ref, *, force: bool) -> None:
        """Ask the job to stop. Workers get their grace unless `force` is set."""

    def exec(self, ref: Ref, node: int, command: Sequence[str], *, tty: bool) -> int:
        """Run a command on a node, on this process's standard streams; give its exit code."""
        raise UsageError(f"the {self.name} scheduler does not support exec")

    def exec_on(self, ref: Ref, node: int, command: Sequence[str], streams: Streams) -> int:
        """Like `exec`, on other streams and from any thread. By default a new process calls it."""
        import json
        import subprocess

        if type(self).exec is Scheduler.exec:
            return self.exec(ref, node, command, tty=False)
        words = [sys.executable, "-m", "trainctl.runs.plain_exec", self.name, json.dumps(dict(ref))]
        stdin, stdout, stderr = streams
        return subprocess.call(
            [*words, str(node), *command], stdin=stdin, stdout=stdout, stderr=stderr
        )

    def python_at_output(self, ref: Ref, output_dir: str, program: str, streams: Streams) -> int:
        """Run `python3 -c PROGRAM FOLDER` where the output folder is, even after the job's end.

        `output_dir` is that folder as the nodes see it. A login may print lines of its own first.
        """
        raise UsageError(f"the {self.name} scheduler cannot reach the files of a run that is over")

    def can_avoid(self, plan: Plan) -> bool:
        """Whether it keeps to `plan.avoid_nodes`, and enough other hosts remain."""
        return False

    def can_wait(self, plan: Plan) -> bool:
        """Whether it holds the job back for `plan.after` and `plan.turn`. If not, a client does."""
        return False

    def cluster_of(self, ref: Ref) -> str | None:
        """A name for the job's cluster. With None, runs share one if they share their target."""
        return None

    def doctor(self, plan: Plan) -> Iterable[Finding]:
        """Check that the plan could run, and submit nothing."""
        return ()

    def find(self, options: Options) -> Iterable[tuple[RunInfo, Ref]]:
        """The runs that the cluster knows, for a machine that has no record of them."""
        return ()

    def find_stored(self, options: Options, prefix: str) -> Iterable[tuple[RunInfo, Ref]]:
        """The runs with ids that start with `prefix`, of those that lasting storage knows.

        It is called for an id that neither the records nor `find` have.
        """
        return ()

    def clean(self, options: Options, cleaning: Cleaning) -> Iterable[Leftover]:
        """What ended jobs have left, and code that no other run needs; never outputs or results.

        With `cleaning.remove`, each is given once it has been removed.
        """
        raise UsageError(f"the {self.name} scheduler does not support clean")
