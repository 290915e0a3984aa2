"""Core's diagnosis rules: failures that look the same on all hardware."""

from __future__ import annotations

from trainctl.hookspecs import hookimpl
from trainctl.model.items import Rule
from trainctl.model.machine import LOCAL
from trainctl.model.plan import Context

_ELSEWHERE = "This rank lost a peer. The cause is in the log of the rank that ended first."

RULES = (
    Rule(
        name="core.fabric",
        pattern=r"check\.(fabric|leader): ",
        kind="network",
        advice="Check the node's network devices and their driver, or keep the job off that node.",
    ),
    Rule(
        name="core.shm",
        pattern=r"insufficient shared memory \(shm\)|out of shared memory"
        r"|unable to (write to file|allocate shared memory\(shm\) for file) </torch_",
        advice="/dev/shm is full. Give the container more, or use fewer data-loader workers.",
    ),
    Rule(
        name="core.host_memory",
        pattern=r"\b(_Array)?MemoryError\b|std::bad_alloc|Cannot allocate memory"
        r"|DefaultCPUAllocator: (can't allocate|not enough) memory|oom[-_]kill event"
        r"|DataLoader worker \(pid \d+\) is killed by signal: Killed",
        kind="oom",
        advice="The node ran out of main memory. Ask for more, or use fewer data-loader workers.",
    ),
    Rule(
        name="core.disk_full",
        pattern=r"No space left on device|Disk quota exceeded"
        r"|PytorchStreamWriter failed writing file",
        advice="A disk or a quota is full. Make room, or set `output_root` to larger storage.",
    ),
    Rule(
        name="core.port_in_use",
        pattern=r"EADDRINUSE|[Aa]ddress already in use",
        kind="network",
        advice="Another process has the port. Use $MASTER_PORT, not a fixed one; a program that "
        "starts its own workers needs `launcher: none`.",
    ),
    Rule(
        name="core.breakpoint",
        pattern=r"\bBdbQuit\b",
        advice="The program stopped in a debugger, or was told to quit there. Under `trainctl run "
        "--debug`, ranks wait at `breakpoint()` for `trainctl debug`.",
    ),
    Rule(
        name="core.open_files",
        pattern=r"Too many open files",
        advice="Raise the limit on open files, `ulimit -n`. On Slurm a job gets the limit of the "
        "shell that submitted it.",
    ),
    Rule(
        name="core.version_from_git",
        pattern=r"setuptools[-_]scm was unable to detect version"
        r"|requires either an sdist tarball, or access to an upstream git"
        r"|Unable to detect version control system",
        advice="The package takes its version from git, and the nodes get the code without .git. "
        "Give a version under `env`: SETUPTOOLS_SCM_PRETEND_VERSION for setuptools-scm and "
        "hatch-vcs, PBR_VERSION for pbr, or POETRY_DYNAMIC_VERSIONING_BYPASS.",
    ),
    Rule(
        name="core.no_repository",
        pattern=r"fatal: not a git repository.*\Z|InvalidGitRepositoryError"
        r"|CalledProcessError: Command '\[?'?git\b.* exit status 128",
        advice="The nodes get the code without .git. Its commit is in $TRAINCTL_GIT_COMMIT.",
    ),
    Rule(
        name="core.missing_module",
        pattern=r"ModuleNotFoundError: No module named|python[\d.]*: No module named",
        advice="Install it in the image or under `setup`, enter its environment with `activate`, "
        "or add its folder to `code.pythonpath`.",
    ),
    Rule(
        name="core.missing_program",
        # Only as the last line, since a script may try a program and go on without it.
        pattern=r": command not found\Z",
        advice="Check the program's name, and that the image or `activate` puts it on PATH. A "
        "script of your own needs its interpreter, or `./`, in front.",
    ),
    Rule(
        name="core.peer_closed",
        # A download that is reset is the rank's own failure, so the line must name a collective's.
        pattern=r"Connection closed by (remote )?peer|gloo/transport/.*Broken pipe"
        r"|(pair\.cc|c10d|NCCL|socketProgress|(Runtime|Dist\w+)Error).*Connection reset by peer",
        echo=True,
        advice=_ELSEWHERE,
    ),
    Rule(
        name="core.store_closed",
        pattern=r"[Ff]ailed to recv, got 0 bytes"
        r"|(recvValue\w*|recvVector|sendBytes) failed on SocketImpl"
        r"|TCPStore server has shut down too early|DistNetworkError: Broken pipe"
        r"|RendezvousConnectionError|RendezvousClosedError",
        echo=True,
        advice=_ELSEWHERE,
    ),
    Rule(
        name="core.gloo_timeout",
        pattern=r"Timed out waiting \d+ms for (recv|send) operation",
        kind="hang",
        echo=True,
        advice="A collective waited for a rank that never joined it. Set `hang_timeout` below "
        "the collectives' timeout, and trainctl will name that rank.",
    ),
    Rule(
        name="core.remote_error",
        pattern=r"ncclRemoteError|remote process exited or there was a network error"
        r"|JAX distributed service detected fatal errors",
        echo=True,
        advice=_ELSEWHERE,
    ),
)


# Where all nodes are one machine, a loopback address is the right one.
_OF_A_CLUSTER = Rule(
    name="core.loopback_name",
    pattern=r"(?i)^(?=.*(gloo|nccl))(?=.*(refused|timed? ?out)).*\b127\.\d+\.\d+\.\d+",
    kind="network",
    advice="A node gave its peers a loopback address, as happens when /etc/hosts maps its own "
    "name to 127.0.1.1. Under `env`, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the "
    "interface that links the nodes, such as eth0.",
)


@hookimpl
def trainctl_diagnose(ctx: Context) -> tuple[Rule, ...]:
    return (_OF_A_CLUSTER, *RULES) if ctx.family != LOCAL and ctx.job.members > 1 else RULES
