"""The job: a recipe with its target and the command line laid over it."""

# Annotations are not postponed here: every run reads them, and evaluating them from text is slow.
from collections.abc import Mapping
from typing import Literal

import attrs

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
    variable_name,
)
from trainctl.model.items import Ready, Step
from trainctl.model.step_pattern import step_pattern

MAX_NODES = 16384
MAX_ROLES = 12
"""Each takes one of the run's ports."""
Launcher = Literal["direct", "torchrun", "none", "ray", "mpi"]
PLUGIN_LAUNCHERS = ("ray", "mpi")
"""Each selects the plugin of its name."""
BASH = ("bash", "-eo", "pipefail", "-c")
"""What runs a `run` that is a script."""


def _subfolder(value: str) -> None:
    inside_code(value)
    if value.strip("./") == "":
        raise ValueError("must name a folder inside the code, not the code itself")


def port_range(text: str) -> tuple[int, int]:
    lowest, _, highest = (part.strip() for part in text.partition("-"))
    if not (lowest.isdecimal() and highest.isdecimal()):
        raise ValueError(f"{text!r} must be a range, such as 7000-8999")
    if not 1024 <= int(lowest) <= int(highest) - 15 <= 65535 - 15:
        raise ValueError(f"{text} must hold at least 16 ports, between 1024 and 65535")
    return int(lowest), int(highest)


@attrs.frozen(kw_only=True)
class Expand:
    """Text in which `${NAME}` is filled in for each worker."""

    expand: str = option(help="`${NAME}` is filled in per worker, and `$$` is `$`.")


@attrs.frozen(kw_only=True)
class EnvEdit:
    """A variable made from others, or from its own value on the node."""

    prepend: str | None = option(None, help="Put in front of the node's value, with a colon.")
    append: str | None = option(None, help="Put after the node's value, with a colon.")
    expand: str | None = option(None, help="`${NAME}` is filled in per worker, and `$$` is `$`.")
    origin: str = ""

    def __attrs_post_init__(self) -> None:
        exactly_one(self, "prepend", "append", "expand")


@attrs.frozen(kw_only=True)
class Activate:
    """A Python environment on the nodes."""

    venv: LocalPath | None = option(None, help="A virtual environment's folder.")
    conda: str | None = option(None, help="A conda environment's name or folder.")
    uv: str | None = option(
        None,
        help="A uv project's folder in the code. Its locked environment is built and entered.",
        check=inside_code,
    )

    def __attrs_post_init__(self) -> None:
        exactly_one(self, "venv", "conda", "uv")


@attrs.frozen(kw_only=True)
class Source:
    """A tree of files."""

    path: LocalPath | None = option(None, help="A folder, as git sees it.", shorthand=True)
    git: str | None = option(None, help="A repository, fetched with your own git and credentials.")
    ref: str | None = option(None, help="The branch, tag or commit of `git`.")

    def __attrs_post_init__(self) -> None:
        if self.path and self.git:
            raise ValueError("has both path and git; set one of them to null")
        if self.ref and not self.git:
            raise ValueError("has ref without git; a path is taken as it is on disk")


@attrs.frozen(kw_only=True)
class Overlay(Source):
    """A further tree, laid over the code."""

    to: str = option(".", help="Where it goes in the code.", check=inside_code)

    def __attrs_post_init__(self) -> None:
        Source.__attrs_post_init__(self)
        exactly_one(self, "path", "git")


@attrs.frozen(kw_only=True)
class Code(Source):
    """What is sent to the nodes."""

    include: tuple[str, ...] = option(
        (), help="Ignored files to send all the same, as `.gitignore` would name them."
    )
    overlay: tuple[Overlay, ...] = option((), help="Further trees, by `git` or `path`.")
    cwd: str = option(".", help="The working directory of steps and workers.", check=inside_code)
    pythonpath: tuple[str, ...] = option(
        (), help="Folders put in front of the image's `PYTHONPATH`.", check=inside_code
    )
    verify_imports: tuple[str, ...] = option(
        (),
        help="Modules that must resolve inside the synced code.",
        check=matching(r"\w+(\.\w+)*", "a module's name"),
    )


@attrs.frozen(kw_only=True)
class Secret:
    """A variable whose value is kept out of everything that is stored or shown."""

    name: str = option(help="The variable.", check=variable_name, shorthand=True)
    optional: bool = option(False, help="Run without it if it is not set.")
    file: LocalPath | None = option(None, help="Read it from this file of the submitter's.")
    secret: str | None = option(None, help="Take it from this existing Kubernetes Secret.")
    key: str | None = option(None, help="Its key in `secret`; by default the variable's name.")

    def __attrs_post_init__(self) -> None:
        if self.file and self.secret:
            raise ValueError("has both file and secret; keep one")
        if self.key and not self.secret:
            raise ValueError("has key without secret")


@attrs.frozen(kw_only=True)
class Stop:
    """How workers are stopped."""

    signal: str = option(
        "TERM",
        help="What workers get on cancel, preemption, the time limit and another's failure.",
        check=matching(
            r"(SIG)?(TERM|INT|HUP|QUIT|USR1|USR2)", "TERM, INT, HUP, QUIT, USR1 or USR2"
        ),
    )
    grace: Duration = option(Duration(120), help="How long they have before KILL.")


@attrs.frozen(kw_only=True)
class Profile:
    """A profiler around some workers."""

    tool: Literal["nsys"] = option("nsys", help="The profiler.", shorthand=True)
    ranks: tuple[int, ...] = option((0,), help="The ranks to profile.", check=between(0, 2**31))
    args: tuple[str, ...] | None = option(None, help="The profiler's arguments, in place of ours.")


@attrs.frozen(kw_only=True)
class Monitor:
    """Ready-made services."""

    tensorboard: str | None = option(
        None, help="Serve this folder of the output folder from node 0; `.` is all of it."
    )
    tensorboard_port: int = option(6006, help="TensorBoard's port.", check=between(1, 65535))
    gpus: Duration | None = option(
        None, help="Record each node's GPU use this often, among the artifacts.", check=positive
    )


def _secret_name(value: str) -> None:
    try:
        variable_name(value)
    except ValueError:  # Its message would repeat the URL.
        raise ValueError(
            "the URL is a secret, so give the name of a variable that holds it, such as HOOK_URL"
        ) from None


@attrs.frozen(kw_only=True)
class Notify:
    """A webhook, to which the job itself posts."""

    url: str = option(
        help="The name of the secret that holds the URL.", check=_secret_name, shorthand=True
    )
    on: tuple[Literal["failed", "succeeded", "restarted", "cancelled"], ...] = option(
        ("failed", "succeeded", "restarted"), help="What is posted."
    )


@attrs.frozen(kw_only=True)
class StepWatch:
    """How the trainer's steps are read from its output, and what is expected of them."""

    pattern: str | None = option(
        None,
        help="A regular expression with the group `step`, and perhaps `loss`, where no built-in "
        "format fits.",
        check=step_pattern,
    )
    timeout: Duration | None = option(
        None, help="No new step for this long is a hang, however much is printed.", check=positive
    )
    fail_on_nan: bool = option(False, help="A loss that is NaN or infinite fails the attempt.")


def _require_command(run: str | tuple[str | Expand, ...]) -> None:
    program = run if isinstance(run, str) else next(iter(run), "")
    if isinstance(program, str) and not program.strip():
        raise ValueError("run is empty; give the command to run")


@attrs.frozen(kw_only=True)
class Role:
    """What some of the job's nodes run, as a world of their own."""

    run: str | tuple[str | Expand, ...] = option(help="Its command, as for a whole job.")
    nodes: int = option(1, help="How many nodes.", check=between(1, MAX_NODES))
    launcher: Launcher | None = option(None, help="By default the job's.")
    procs_per_node: int | None = option(None, help="By default the job's.", check=between(1, 1024))
    env: Mapping[str, str | EnvEdit] = option(
        {}, help="Variables, laid over the job's.", check=variable_name
    )
    ready: Ready | None = option(None, help="Roles below it start only once it is ready.")
    background: bool = option(
        False, help="Stop it when the other roles have ended. If it ends first, the attempt fails."
    )

    def __attrs_post_init__(self) -> None:
        _require_command(self.run)


role_name = matching(
    r"(?!(rank|node|event)$)[A-Za-z][A-Za-z0-9_-]{0,31}",
    "up to 32 letters, digits, - and _, with a letter first, and not rank, node or event",
)


@attrs.frozen(kw_only=True)
class Job:
    """What to run."""

    run: str | tuple[str | Expand, ...] = option(
        help="An exact argv, or a bash script run once per worker."
    )
    roles: Mapping[str, Role] = option(
        {}, help="In place of `run`: what each group of nodes runs.", check=role_name
    )
    name: str = option(
        "job",
        help="Names the job and its output folder; by default the recipe's folder.",
        check=matching(r"(?!\.\.?$)[^/\x00-\x1f]{1,100}", "1 to 100 characters, with no slash"),
    )
    nodes: int = option(1, help="How many nodes.", check=between(1, MAX_NODES))
    spares: int = option(
        0, help="Further nodes, which wait prepared to take a lost rank.", check=between(0, 1024)
    )
    min_nodes: int | None = option(
        None,
        help="With no spare left, go on with fewer nodes, down to this many.",
        check=between(1, MAX_NODES),
    )
    procs_per_node: int | None = option(
        None, help="Workers a node; by default one per accelerator, else 1.", check=between(1, 1024)
    )
    image: str | None = option(
        None,
        help="The container image. `local` does not use it.",
        check=matching(r"[^-\x00-\x1f][^\x00-\x1f]*", "an image's name or path"),
    )
    activate: Activate | None = option(None, help="A Python environment, entered before `setup`.")
    code: Code | None = option(
        None, help="By default the recipe's folder; `none` runs the image's own code."
    )
    env: Mapping[str, str | EnvEdit] = option(
        {}, help="Variables, exactly as typed. They win over all others.", check=variable_name
    )
    secrets: tuple[Secret, ...] = option(
        (), help="From where the target says, else from the submitter's environment."
    )
    mounts: tuple[str, ...] = option(
        (), help="Storage that the target binds, at `$TRAINCTL_MOUNT_<NAME>`.", check=item_name
    )
    persist: tuple[str, ...] = option(
        (),
        help="Folders of the working directory that are links into the output folder.",
        check=_subfolder,
    )
    output_root: str | None = option(None, help="A mount or path that holds the output folders.")
    output_dir: str | None = option(
        None, help="The output folder itself: a path, or a mount's name and a path in it."
    )
    labels: Mapping[str, str] = option({}, help="Labels for the scheduler's objects.")
    setup: tuple[Step, ...] = option((), help="Steps that install dependencies.")
    compile: tuple[Step, ...] = option((), help="Steps that finish before any worker starts.")
    services: tuple[Step, ...] = option((), help="Run beside the workers, until the attempt ends.")
    checks: tuple[Step, ...] = option(
        (), help="Run on each node before each attempt. A failure blames the host."
    )
    finalize: tuple[Step, ...] = option((), help="Steps run after the workers, however they end.")
    launcher: Launcher = option(
        "direct", help="What starts the workers; `none` is one process a node."
    )
    profile: Profile | None = option(None, help="Profile some ranks.")
    monitor: Monitor = option(Monitor(), help="TensorBoard and GPU monitoring.")
    notify: Notify | None = option(None, help="Post the run's end and restarts to a webhook.")
    time_limit: Duration | None = option(
        None, help="Running time of each allocation; queueing does not count.", check=positive
    )
    restarts: int = option(
        0, help="Restarts in place, after a worker fails or hangs.", check=between(0, 10000)
    )
    requeues: int = option(
        3,
        help="Restarts by the scheduler, after a node is lost or preempted.",
        check=between(0, 10000),
    )
    warm_start: bool | None = option(
        None, help="Keep the next attempt's workers waiting, with their libraries imported."
    )
    progress: StepWatch = option(StepWatch(), help="Reading and watching the trainer's steps.")
    hang_timeout: Duration | None = option(
        None, help="No output from any worker for this long is a hang.", check=positive
    )
    start_timeout: Duration = option(
        Duration(1800), help="How long to wait for late nodes.", check=positive
    )
    node_timeout: Duration = option(
        Duration(300), help="A node that is silent for this long is lost.", check=positive
    )
    ports: str = option(
        "20000-29999", help="The TCP ports from which a run takes 16.", check=port_range
    )
    stop: Stop = option(Stop(), help="How workers are stopped.")
    plugins: tuple[str, ...] = option((), help="Further plugins whose hooks apply.")
    skip: tuple[str, ...] = option((), help="Names of plugin steps and wrappers to leave out.")

    def __attrs_post_init__(self) -> None:
        _require_command(self.run)

    @property
    def main_role(self) -> str | None:
        """The last that is not `background`. The job's own `run` and `launcher` are that one's."""
        return next((n for n, role in reversed([*self.roles.items()]) if not role.background), None)

    @property
    def launchers(self) -> set[str]:
        return {self.launcher, *(role.launcher or self.launcher for role in self.roles.values())}

    def as_role(self, name: str) -> "Job":
        """With the keys of that role in place of its own, apart from `nodes` and `env`."""
        role = self.roles[name]
        launcher = role.launcher or self.launcher
        return attrs.evolve(
            self, run=role.run, launcher=launcher, procs_per_node=role.procs_per_node
        )

    @property
    def members(self) -> int:
        """How many nodes the scheduler is to give: `nodes` and `spares`."""
        return self.nodes + self.spares

    @property
    def elastic(self) -> bool:
        """Whether the job goes on in its allocation when a node other than node 0 is lost."""
        return (self.min_nodes or self.nodes) < self.members
