"""`launcher: mpi`: one Open MPI world among a role's workers.

The image's mpirun starts a stand-by for each rank, through daemons that the agents start. That
hands its variables over to the agent's worker, and lasts as long as it does. So each rank has its
own log, exit code and grace, as under any other launcher.
"""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Context, EnvVar, Ready, Rule, Step, Wrapper, hookimpl
from trainctl.launchers import script_of

_CHECK = """\
if ! command -v mpirun >/dev/null; then
  echo "mpi.check: there is no \\`mpirun\\` on this node's PATH" >&2
  exit 1
fi
version=$(mpirun --version 2>&1) || true
if [[ $version != *"Open MPI"* && $version != *OpenRTE* ]]; then
  echo "mpi.check: there is no Open MPI here, as \\`mpirun --version\\` says: ${version:0:300}" >&2
  exit 1
fi
"""
_FOLDER = 'folder="$TRAINCTL_SCRATCH_DIR/mpi-$TRAINCTL_ATTEMPT"\n'
_ALL_STAND_BY = 'set -- "$folder"/*.sh; [ -e "$1" ] && [ $# = "$TRAINCTL_PROCS_PER_NODE" ]'
_TAKE_OVER = """\
source "$folder/$RANK.sh"
echo $$ >"$folder/$RANK.pid"
unset TRAINCTL_MPI_TOKEN
"""
# Nodes that are one machine would give their shared memory the same names.
_OWN_MEMORY = """\
for part in btl_vader btl_sm osc_sm osc_rdma; do
  export "OMPI_MCA_${part}_backing_directory=$folder"
done
"""

RULES = (
    Rule(
        name="mpi.missing",
        pattern=r"mpi\.check: there is no",
        advice="`launcher: mpi` uses the image's own Open MPI. Install it there, or put its `bin` "
        "on PATH with `env: {PATH: {prepend: FOLDER}}`.",
    ),
    Rule(
        name="mpi.no_finalize",
        pattern=r"exiting improperly",
        advice="A rank exited without MPI_Init or MPI_Finalize while the others went on.",
    ),
    Rule(
        name="mpi.interfaces",
        pattern=r"failed to TCP connect to a peer MPI process|unable to find a usable route"
        r"|At least one pair of MPI processes are unable to reach each other",
        kind="network",
        advice="Under `env`, name the nodes' shared interface in OMPI_MCA_btl_tcp_if_include "
        "and OMPI_MCA_oob_tcp_if_include.",
    ),
    Rule(
        name="mpi.peer_closed",
        pattern=r"mca_btl_tcp_frag_\w+: \w+ (failed|error)|MPI_ERR_PROC_ABORTED"
        r"|communication peer process has unexpectedly disconnected"
        r"|PMIX ERROR: (ERROR|UNREACHABLE) in file|An error occurred in Socket closed",
        echo=True,
        advice="This rank lost a peer. The cause is in the log of the rank that ended first.",
    ),
)


@hookimpl
def trainctl_environment(ctx: Context) -> Iterator[EnvVar]:
    if ctx.job.launcher != "mpi":
        return
    yield EnvVar("TRAINCTL_MPI_TOKEN", mode="token")
    if ctx.family == "local":
        for part in ("btl", "oob"):
            yield EnvVar(f"OMPI_MCA_{part}_tcp_if_include", "127.0.0.0/8", "default")
        yield EnvVar("OMPI_MCA_coll", "^han", "default")  # It hangs if nodes share a host's name.
        yield EnvVar("OMPI_MCA_mpi_yield_when_idle", "1", "default")  # Its ranks share the cores.


@hookimpl
def trainctl_compile(ctx: Context) -> list[Step]:
    """A role may have a PATH of its own, so there the service does the check."""
    is_plain = ctx.job.launcher == "mpi" and not ctx.job.roles
    return [Step(name="mpi.check", run=_CHECK)] if is_plain else []


@hookimpl
def trainctl_services(ctx: Context) -> list[Step]:
    if ctx.job.launcher != "mpi":
        return []
    run = _CHECK * bool(ctx.job.roles)
    run += f'{_FOLDER}set -- "$folder"\n{script_of("mpi_daemon.py")}'
    return [
        Step(name="mpi.daemon", run=run, ready=Ready(run=_FOLDER + _ALL_STAND_BY), required=True)
    ]


@hookimpl
def trainctl_launch(ctx: Context) -> list[Wrapper]:
    run = _FOLDER + _TAKE_OVER + _OWN_MEMORY * (ctx.family == "local") + 'exec "$@"\n'
    return [Wrapper(name="mpi.rank", run=run)] if ctx.job.launcher == "mpi" else []


@hookimpl
def trainctl_diagnose(ctx: Context) -> tuple[Rule, ...]:
    return RULES
