"""Open MPI's ranks as trainctl's workers."""

import shutil

import pytest

from trainctl.testing.scripts import assert_nothing_left

PROGRAM = """\
import os, signal, sys, time
from mpi4py import MPI
world, env = MPI.COMM_WORLD, os.environ
assert (world.rank, world.size) == (int(env["RANK"]), int(env["WORLD_SIZE"]))
assert env["LOCAL_RANK"] == env["OMPI_COMM_WORLD_LOCAL_RANK"]
if world.rank == 0:  # As torch.distributed would.
    import socket
    socket.create_server(("", int(env["MASTER_PORT"])))
world.barrier()
if world.rank == 3 and env["TRAINCTL_ATTEMPT"] == "0":
    exec(sys.argv[1])
print("sum", world.allreduce(1))
"""


def write(harness, fault, **keys):
    harness.sandbox.write("p.py", PROGRAM)
    harness.sandbox.recipe(
        nodes=2, procs_per_node=2, launcher="mpi", run=["python3", "p.py", fault], **keys
    )


@pytest.mark.examples
@pytest.mark.parametrize(
    ("fault", "code"),
    [("os._exit(7)", 7), ("world.Abort(9)", 9), ("os.kill(os.getpid(), 11)", 139)],
)
def test_the_failing_rank_and_its_code_are_named_and_a_restart_is_a_new_world(harness, fault, code):
    write(harness, fault, restarts=1)
    assert harness.run(code=0).stdout.count("sum 4") == 4
    status = harness.sandbox.status()
    (failure,) = status["failures"]
    assert (failure["rank"], failure["node"], failure["exit_code"]) == (3, 1, code)
    assert_nothing_left(harness, status["id"])


@pytest.mark.examples
def test_a_rank_that_leaves_without_finalizing_is_no_endless_wait(harness):
    write(harness, "os._exit(0)")
    assert "MPI_Finalize" in harness.run(code=1).stderr


def test_an_image_without_mpi_says_what_to_add(sandbox, without_programs):
    sandbox.recipe(nodes=2, launcher="mpi", run="true", env={"PATH": without_programs("mpirun")})
    assert "the image's own Open MPI" in sandbox.cli("run", code=1).stderr


@pytest.mark.parametrize(
    ("keys", "warns"),
    [
        ({"run": "python3 p.py"}, True),
        ({"run": "python3 -m mpi4py other.py", "launcher": "torchrun"}, True),
        ({"run": "mpirun -n 2 ./a.out", "launcher": "none"}, True),
        ({"run": "python3 p.py", "launcher": "mpi"}, False),
        ({"run": "python3 p.py", "nodes": 1}, False),
        ({"run": "mpirun -n 2 ./a.out", "launcher": "none", "nodes": 1}, False),
        ({"run": "python3 optional.py"}, False),
    ],
)
def test_other_launchers_warn_of_an_mpi_program(sandbox, keys, warns):
    sandbox.write("p.py", PROGRAM)
    sandbox.write("optional.py", "if USE_MPI:\n    from mpi4py import MPI\n")
    sandbox.recipe(**{"nodes": 2, **keys})
    assert ("`launcher: mpi`" in sandbox.cli("plan", code=0).stderr) == warns


@pytest.mark.examples
@pytest.mark.parametrize(("program", "warns"), [("ompi_info", True), ("true", False)])
def test_a_node_warns_of_a_program_that_is_linked_with_mpi(harness, program, warns):
    harness.sandbox.recipe(nodes=2, run=[shutil.which(program), "--version"])
    assert ("is linked with MPI" in harness.run(code=0).stderr) == warns


def test_a_script_that_would_hang_on_an_exception_draws_a_warning(sandbox):
    sandbox.write("p.py", PROGRAM)
    sandbox.recipe(launcher="mpi", run="python3 p.py")
    assert "`python3 -m mpi4py p.py`" in sandbox.cli("plan", code=0).stderr


def test_mpirun_within_mpirun_is_refused(sandbox):
    sandbox.recipe(launcher="mpi", run="mpirun ./a.out")
    assert "the program alone" in sandbox.cli("run", code=2).stderr
