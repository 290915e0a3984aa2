"""Programs and machines that are not as tidy as the examples."""

import re
import resource
import socket

import pytest

from agent.scripts import AWAIT_GO, UP
from trainctl.testing import eventually
from trainctl.testing.scripts import printed

pytestmark = pytest.mark.examples


def test_a_helper_that_outlives_the_program_is_named(harness):
    script = f"bash -c 'trap \"\" TERM; {UP}; {AWAIT_GO}' &\n"
    script += 'until [ -e "$SHARED/up0-0" ]; do sleep 0.1; done'
    harness.sandbox.recipe(run=script, stop={"grace": "1m"})
    client = harness.start()
    note = next(line for line in client.stderr if "has ended" in line)
    assert "bash (" in note and "`stop.grace` (60s)" in note
    (harness.shared / "go").touch()
    assert client.wait() == 0


def test_escapes_for_a_terminal_are_no_part_of_a_failure(sandbox):
    sandbox.recipe(run=r"printf '\e]0;title\a\e[2K\e[1;31mbad\e(B\e[m \e]8;;x\e\\batch\n'; exit 1")
    sandbox.cli("run", code=1)
    assert sandbox.status()["failure"]["evidence"] == "bad batch"
    assert "    | bad batch\n" in sandbox.cli("why").stdout


@pytest.mark.parametrize(("limit", "workers", "code"), [(100, 2, 0), (50, 1, 0), (64, 80, None)])
def test_a_low_limit_on_open_files_is_enough_or_is_named(sandbox, limit, workers, code):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    sandbox.recipe(nodes=2 if code == 0 else 1, procs_per_node=workers, run=["sleep", "2"])
    done = sandbox.cli("run", code=code, preexec_fn=lower)
    assert code == 0 or (done.returncode and "ulimit -n" in done.stderr), done.stderr


def test_torchrun_may_give_every_worker_the_local_rank_0(sandbox):
    env = {"PET_VIRTUAL_LOCAL_RANK": "1"}
    script = 'echo "$RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES"'
    sandbox.recipe(procs_per_node=2, launcher="torchrun", env=env, run=script)
    stdout = sandbox.cli("run", code=0).stdout
    assert (printed(stdout, 0), printed(stdout, 1)) == (["0 0 0"], ["1 0 1"])


def test_a_run_keeps_to_its_ports_and_one_that_is_taken_costs_no_restart(harness):
    harness.sandbox.write(
        "t.py",
        "import os, socket, time\n"
        "env = os.environ\n"
        "print(env['MASTER_PORT'], env['TRAINCTL_LEADER_PORT'])\n"
        "open(env['SHARED'] + '/port', 'w').write(env['MASTER_PORT'])\n"
        "while not os.path.exists(env['SHARED'] + '/go'):\n"
        "    time.sleep(0.1)\n"
        "socket.socket().bind(('127.0.0.1', int(env['MASTER_PORT'])))\n"
        "assert env['TRAINCTL_ATTEMPT'] == '2'\n",
    )
    harness.sandbox.recipe(ports="7100-7899", restarts=1, run=["python3", "t.py"])
    harness.submit()
    port = harness.shared / "port"
    taken = eventually(lambda: port.exists() and port.read_text(), "the port")
    with socket.create_server(("127.0.0.1", int(taken))):
        (harness.shared / "go").touch()
        status = harness.sandbox.wait()
    assert (status["state"], status["attempts"]) == ("succeeded", 3)
    first = printed(harness.sandbox.cli("logs").stdout, 0)[0]
    assert all(7100 <= int(word) <= 7899 for word in first.split())


def test_a_port_of_the_programs_own_choosing_is_not_excused(sandbox):
    sandbox.recipe(run="echo 'port 29500: address already in use'; exit 1", ports="7100-7899")
    sandbox.cli("run", code=1)
    assert sandbox.status()["attempts"] == 1
    assert "at least 16 ports" in sandbox.cli("run", "--set", "ports=7000-7003", code=2).stderr


def test_a_version_from_git_fails_with_advice_that_works(sandbox):
    sandbox.write(
        "pyproject.toml",
        '[build-system]\nrequires = ["setuptools", "setuptools-scm"]\n'
        '[project]\nname = "mine"\ndynamic = ["version"]\n[tool.setuptools_scm]\n',
    )
    install = 'python -m pip install --no-index --no-build-isolation -t "$TRAINCTL_SCRATCH_DIR" .'
    sandbox.recipe(setup=[install], run="true")
    sandbox.cli("run", code=1)
    variable = re.search(r"SETUPTOOLS\w+", sandbox.status()["failure"]["advice"])[0]
    sandbox.cli("run", "--set", f"env.{variable}=1.0", code=0)
