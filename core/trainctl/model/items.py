"""What hooks return. The planner fills in `origin`: the plugin or file that gave the item."""

from __future__ import annotations

from typing import ClassVar, Literal

import attrs

from trainctl.agent.protocol.failures import FailureKind
from trainctl.model.fields import (
    Duration,
    LocalPath,
    between,
    exactly_one,
    inside_code,
    item_name,
    matching,
    option,
    positive,
)


@attrs.frozen(kw_only=True)
class Ready:
    """How a service or a role shows, on each of its nodes, that others can use it."""

    port: int | None = option(None, help="It listens on this TCP port.", check=between(1, 65535))
    run: str | None = option(None, help="This script passes. It is tried until it does.")
    timeout: Duration | None = option(
        None, help="Fail the run after this long; by default `start_timeout`.", check=positive
    )

    def __attrs_post_init__(self) -> None:
        exactly_one(self, "port", "run")
        if self.run is not None and not self.run.strip():
            raise ValueError("run is empty; give a script that passes once it is ready")


@attrs.frozen(kw_only=True)
class Step:
    """A bash script run in one phase, or beside the workers as a service."""

    run: str = option(help="The script, run under `bash -eo pipefail`.", shorthand=True)
    name: str = option("", help="Unique; by default the list and position.", check=item_name)
    scope: Literal["node", "once"] = option("node", help="Every node, or node 0 alone.")
    timeout: Duration | None = option(None, help="Fail the step after this long.", check=positive)
    inputs: tuple[str, ...] = option(
        (),
        help="Files, folders or globs that decide the outputs; enables caching.",
        check=inside_code,
    )
    outputs: tuple[str, ...] = option(
        (), help="What the step makes; a `once` step's reach every node.", check=inside_code
    )
    when: Literal["always", "success", "failure"] = option(
        "always", help="For `finalize`: the results after which it runs."
    )
    bake: bool = option(False, help="`trainctl bake` puts the step into the image.")
    parallel: bool = option(
        False, help="For `setup`: nodes need not take turns where they share a Python environment."
    )
    ready: Ready | None = option(
        None, help="For `services`: later ones, and the workers, start only once it is ready."
    )
    required: bool = option(False, help="For `services`: the attempt fails if it ends.")
    replaces: str | None = option(None, help="The name of an earlier step whose place it takes.")
    before: str | None = option(None, help="The name of a step of this phase to run before.")
    after: str | None = option(None, help="The name of a step of this phase to run after.")
    rehearsal: bool = False
    """All nodes start it together, and it may start the workers with `$TRAINCTL_LAUNCH [ARGS]`.

    What it writes to the output and working folders is thrown away. It is skipped once training
    has begun in this run.
    """
    ends_run: bool = False
    """The run succeeds after this step, with no workers and no `finalize`."""
    origin: str = ""


@attrs.frozen(kw_only=True)
class Wrapper:
    """A bash script around each worker. It gets the command as `"$@"`; the first is outermost."""

    name: str
    run: str
    ranks: tuple[int, ...] | None = None
    needs: str | None = None
    """A program without which the wrapper is left out, with a note."""
    replaces: str | None = None
    before: str | None = None
    after: str | None = None
    origin: str = ""


@attrs.frozen
class EnvVar:
    """A variable for steps and workers. The user's `env` wins over a plugin's.

    `default` leaves a value that the node has; `expand` fills in `${NAME}` for each worker.
    `token` is a random secret, the same on all nodes of a run, which is masked in its output.
    """

    name: str
    value: str = ""
    mode: Literal["set", "default", "prepend", "append", "expand", "unset", "token"] = "set"
    workers_only: bool = attrs.field(default=False, kw_only=True)
    """Steps, services and `exec` do not get it."""
    origin: str = attrs.field(default="", kw_only=True)


@attrs.frozen
class Label:
    """A name and a value for the scheduler's objects. The user's label of that name wins."""

    name: str
    value: str
    origin: str = attrs.field(default="", kw_only=True)


@attrs.frozen(kw_only=True)
class Mount:
    """Storage that every node sees."""

    name: str = ""
    path: LocalPath | None = option(None, help="A folder on the nodes.", shorthand=True)
    claim: str | None = option(None, help="A Kubernetes PersistentVolumeClaim.")
    bucket: str | None = option(None, help="A bucket, on a backend that can mount one.")
    at: str | None = option(
        None,
        help="Where the job sees it: by default `path`, or else `/mnt/NAME`.",
        check=matching(r"/.+", "an absolute path"),
    )
    read_only: bool = option(False, help="Mount it read-only, where the scheduler mounts it.")
    options: tuple[str, ...] = option((), help="Mount options for a bucket's driver.")
    always: bool = option(False, help="Give it to every job, whether or not the recipe names it.")
    origin: str = ""

    def __attrs_post_init__(self) -> None:
        exactly_one(self, "path", "claim", "bucket")

    @property
    def location(self) -> str:
        return self.at or self.path or f"/mnt/{self.name}"

    @property
    def variable(self) -> str:
        return "TRAINCTL_MOUNT_" + self.name.upper().replace("-", "_").replace(".", "_")


@attrs.frozen(kw_only=True)
class Piece:
    """Base of the resources that only one family of schedulers understands, such as a sidecar."""

    family: ClassVar[str]
    origin: str = ""


@attrs.frozen
class Problem:
    """A finding of `trainctl_validate`. Say what is wrong and what to do next."""

    message: str
    level: Literal["error", "warning"] = "error"
    origin: str = attrs.field(default="", kw_only=True)


@attrs.frozen(kw_only=True)
class Rule:
    """An explanation of a failed process, given when a pattern is found in its last lines."""

    name: str
    pattern: str
    advice: str = ""
    kind: FailureKind | None = None
    echo: bool = False
    """The message only shows that another rank failed, so the cause is looked for elsewhere."""
    host_fault: bool = False
    """The host is at fault and not the program, so the job leaves it behind if it can."""
    origin: str = ""
