"""Roles, and services that others wait for."""

import json
import re

import pytest

import trainctl
from faults.test_hosts import await_spares
from local.harness import LocalHarness
from trainctl.testing import eventually
from trainctl.testing.scripts import AWAIT_GO, FOREVER, assert_nothing_left

UP = 'touch "$SHARED/up-$TRAINCTL_ROLE-$TRAINCTL_NODE_RANK-$TRAINCTL_ATTEMPT"'
IS_UP = {"run": '[ -e "$SHARED/up-server-0-$TRAINCTL_ATTEMPT" ]'}
SERVER = {"launcher": "none", "run": f"{UP}; {FOREVER}", "background": True, "ready": IS_UP}


@pytest.fixture
def harness(sandbox):
    return LocalHarness(sandbox)


def test_each_role_is_a_world_of_its_own_and_starts_in_its_turn(harness):
    box = harness.sandbox
    show = "echo $TRAINCTL_ROLE $RANK/$WORLD_SIZE $TRAINCTL_NODE_RANK/$TRAINCTL_NNODES"
    show += " $WHO $MASTER_PORT"
    server = {**SERVER, "launcher": "direct", "run": f"{show}; sleep 1; {SERVER['run']}"}
    trainer = {
        "nodes": 2,
        "procs_per_node": 2,
        "env": {"WHO": "own"},
        "run": f'{IS_UP["run"]}; {show} "$@" $TRAINCTL_HOSTS $TRAINCTL_ROLE_TRAINER_HOSTS',
    }
    box.recipe(env={"WHO": "all"}, roles={"server": server, "trainer": trainer})
    lines = sorted(harness.run("--", "word", code=0).stdout.splitlines())
    ports = [line.split()[7] for line in lines]
    assert len(set(ports)) == 2
    hosts = "127.0.0.1,127.0.0.1,127.0.0.1 127.0.0.1,127.0.0.1"
    assert lines == [
        f"[server rank 0] server 0/1 0/1 all {ports[0]}",
        *(
            f"[trainer rank {n}] trainer {n}/4 {n // 2}/2 own {ports[1]} word {hosts}"
            for n in range(4)
        ),
    ]
    assert box.cli("logs", "--role", "server").stdout.splitlines() == lines[:1]
    assert sorted(box.cli("logs", "--rank", 0).stdout.splitlines()) == lines[:2]
    (line,) = trainctl.find_run().logs(role="trainer", rank=3)
    assert (line.role, line.rank, str(line)) == ("trainer", 3, lines[-1])
    assert "did you mean 'trainer'" in box.cli("logs", "--role", "tranier", code=2).stderr
    assert re.search(
        r"role server +1 x 1 \(launcher direct, background, ready", box.cli("plan").stdout
    )
    assert_nothing_left(harness, box.status()["id"])


@pytest.mark.examples
def test_a_failure_in_one_role_restarts_all_and_is_named(harness):
    box = harness.sandbox
    server = {**SERVER, "run": f'{UP}; until [ -e "$SHARED/up-trainer-1-0" ]; do sleep 0.1; done'}
    server["run"] += f'; [ "$TRAINCTL_ATTEMPT" = 0 ] || {FOREVER}'
    trainer = {"nodes": 2, "run": f'{UP}; [ "$TRAINCTL_ATTEMPT$RANK" != 11 ] || exit 5; {FOREVER}'}
    box.recipe(restarts=1, roles={"server": server, "trainer": trainer})
    harness.run(code=5)
    status = box.status()
    first, last = status["failures"][0], status["failure"]
    assert (first["role"], first["exit_code"]) == ("server", 1)
    assert "before the job's end" in first["message"]
    assert (last["role"], last["rank"], last["node"]) == ("trainer", 1, 2)
    for command in (["why"], ["status"], ["report", "--output", "-"]):
        text = box.cli(*command, code=0).stdout
        assert "rank 1 of trainer on node 2" in text and "trainer (2 nodes, on " in text
    assert ">server node 0<" in text


@pytest.mark.parametrize("place", ["role", "service"])
@pytest.mark.examples
def test_what_serves_others_outlives_their_last_save(harness, place):
    serve = f'trap \'rm "$SHARED/serving"; exit\' TERM; touch "$SHARED/serving"; {FOREVER} & wait'
    save = 'sleep 1.5; cp "$SHARED/serving" "$SHARED/saved"; exit'
    train = f"[ $RANK = 1 ] || exit 0; trap '{save}' TERM; {UP}; {FOREVER} & wait"
    ready = {"run": '[ -e "$SHARED/serving" ]'}
    if place == "role":
        roles = {
            "server": {**SERVER, "run": serve, "ready": ready},
            "default": {"nodes": 2, "run": train},
        }
        harness.sandbox.recipe(roles=roles)
    else:
        service = {"run": serve, "scope": "once", "ready": ready, "required": True}
        harness.sandbox.recipe(nodes=2, run=train, services=[service])
    run_id = harness.submit()
    harness.await_files("up-default-1-0")
    harness.sandbox.cli("cancel", run_id, code=0)
    assert (harness.shared / "saved").exists() and not (harness.shared / "serving").exists()


def test_a_service_lives_until_the_other_nodes_end_and_must_if_it_is_required(harness):
    service = {
        "name": "db",
        "scope": "once",
        "required": True,
        "run": f"{AWAIT_GO}; echo full; exit 4",
    }
    harness.sandbox.recipe(
        nodes=2, services=[service], run=f"[ $RANK = 0 ] || {{ sleep 1; {UP}; {FOREVER}; }}"
    )
    run_id = harness.submit()
    harness.await_files("up-default-1-0")
    (harness.shared / "go").touch()
    failure = harness.sandbox.wait(run_id)["failure"]
    assert (failure["step"], failure["exit_code"], failure["evidence"]) == ("db", 4, "full")


@pytest.mark.parametrize(
    ("server", "code", "said"),
    [
        (
            {"run": f"echo loading; {FOREVER}", "ready": {"port": 9}},
            125,
            "listen on port 9 within 2s",
        ),
        (
            {"ready": {"run": f"echo not yet; {FOREVER}", "timeout": "1s"}},
            125,
            "raise `ready.timeout`",
        ),
        ({"run": "exit 3"}, 3, "of server on node 0 exited with code 3"),
    ],
)
def test_a_role_that_never_gets_ready_ends_the_run(harness, server, code, said):
    roles = {"server": {**SERVER, **server}, "trainer": {"run": UP}}
    harness.sandbox.recipe(
        start_timeout="20s" if code == 3 else "2s", hang_timeout="0.5s", roles=roles
    )
    assert said in harness.run(code=code).stderr
    assert not list(harness.shared.glob("up-trainer*"))
    assert_nothing_left(harness, harness.sandbox.status()["id"])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"run": "true"}, "`run` or `roles`, not both"),
        ({"nodes": 4}, "add up to 3 (1 of a + 2 of b), not 4"),
        ({"min_nodes": 2}, "cannot shrink"),
        ({"roles": {"a": {"run": "true", "background": True}}}, "all are `background`"),
        ({"roles": {"a-b": {"run": "true"}, "a_b": {"run": "true"}}}, "the same variables"),
        ({"roles": {"a b": {"run": "true"}}}, "must be up to 32 letters"),
        ({"roles": {"a": {"nodes": 1}}}, "needs the key 'run'"),
        ({"roles": {"a": {"run": "true", "ready": {}}}}, "exactly one of port, run"),
        ({"setup": [{"run": "true", "required": True}]}, "only for `services`"),
    ],
)
def test_what_cannot_work_is_refused(sandbox, keys, said):
    sandbox.recipe(**{"roles": {"a": {"run": "true"}, "b": {"run": "true", "nodes": 2}}, **keys})
    with pytest.raises(trainctl.UsageError, match=re.escape(said)):
        trainctl.plan(trainctl.load_recipe())


@pytest.mark.examples
def test_a_spare_takes_over_a_role(harness):
    trainer = {"nodes": 2, "run": f"{UP}; {AWAIT_GO}"}
    harness.sandbox.recipe(spares=1, roles={"server": SERVER, "trainer": trainer})
    run = trainctl.find_run(harness.submit())
    harness.await_files("up-trainer-0-0", "up-trainer-1-0")
    await_spares(run)
    harness.kill_agent(run.id, 3)
    harness.await_files("up-server-0-1", "up-trainer-0-1", "up-trainer-1-1")
    (harness.shared / "go").touch()
    status = run.wait(120)
    assert (status.state, [each.role for each in status.failures]) == ("succeeded", ["server"])


@pytest.mark.examples
def test_stacks_and_hangs_go_by_role_and_a_servers_chatter_hides_nothing(harness):
    box = harness.sandbox
    box.write("chat.py", "import time\nwhile True:\n    print('idle'); time.sleep(0.1)\n")
    box.write(
        "t.py",
        "import os, time\ndef all_reduce(): time.sleep(0.1)\ndef load(): time.sleep(0.1)\n"
        "while True:\n    load() if os.environ['RANK'] == '2' else all_reduce()\n"
        "    os.path.exists(os.environ['SHARED'] + '/go') or print('busy')\n",
    )
    server = {"run": "python3 chat.py", "background": True, "procs_per_node": 3}
    box.recipe(
        hang_timeout="4s",
        roles={"server": server, "trainer": {"procs_per_node": 3, "run": "python3 t.py"}},
    )
    run_id = harness.submit()
    eventually(lambda: "busy" in box.cli("logs", "--rank", 2).stdout, "the trainers")
    found = json.loads(box.cli("stacks", "--json", code=0).stdout)
    assert (found["role"], found["holding_up"]) == ("trainer", [2])
    assert ("server", [0, 1, 2]) in [(each["role"], each["ranks"]) for each in found["groups"]]
    (harness.shared / "go").touch()
    failure = box.wait(run_id)["failure"]
    assert (failure["kind"], failure["role"], failure["rank"]) == ("hang", "trainer", 2)


@pytest.mark.examples
def test_roles_run_in_a_hold_and_take_an_update(harness):
    box = harness.sandbox

    def write(run, nodes=1):
        box.recipe(roles={"server": SERVER, "trainer": {"nodes": nodes, "run": run}})

    write("echo first", nodes=2)
    hold = box.cli("hold", "-t", "under-test", "--for", "10m", code=0).stdout.strip()
    assert box.cli("run", "--in", hold, code=0).stdout.count("first") == 2
    write(f"echo step 1 loss 1; {FOREVER}")
    run_id = box.cli("run", "--in", hold, "-d", code=0).stdout.strip()
    eventually(lambda: "step 1" in box.cli("logs", run_id).stdout, "the first step")
    write("true", nodes=2)
    box.cli("update", run_id, code=2)
    write("echo step 2 loss 1")
    box.cli("update", run_id, code=0)
    assert box.wait(run_id)["state"] == "succeeded"


@pytest.mark.examples
def test_only_the_main_roles_steps_count_and_nobody_waits_for_the_last_to_be_ready(harness):
    box = harness.sandbox
    other = {"run": "echo step 900 loss 99.0", "env": {"P": {"prepend": "/role"}}}
    trainer = {"run": 'sleep 3; for i in 1 2; do echo "step $i loss 1.$i"; done'}
    watcher = {"run": FOREVER, "background": True, "ready": {"run": "false"}}
    box.recipe(
        env={"P": {"prepend": "/job"}},
        progress={"timeout": "1s"},
        roles={"a": {**other, "run": other["run"] + " $P"}, "trainer": trainer, "z": watcher},
    )
    assert "99.0 /role:/job" in harness.run(code=0).stdout
    assert box.status()["step"] == 2
    page = trainctl.find_run().report()
    assert "last 1.2" in page and "last 99" not in page


@pytest.mark.examples
def test_a_services_daemon_outlives_the_workers_grace(harness):
    daemon = f"setsid bash -c 'echo $$ > $SHARED/pid~; mv $SHARED/pid~ $SHARED/pid; {FOREVER}' &"
    save = "sleep 1; kill -0 $(cat $SHARED/pid) && touch $SHARED/saved; exit"
    harness.sandbox.recipe(
        services=[{"run": daemon, "ready": {"run": "test -e $SHARED/pid"}}],
        run=f"trap '{save}' TERM; touch $SHARED/up; sleep 600 & wait",
    )
    run_id = harness.submit()
    harness.await_files("up")
    harness.sandbox.cli("cancel", run_id, code=0)
    assert (harness.shared / "saved").exists()
    assert_nothing_left(harness, run_id)


def test_a_launcher_is_looked_for_on_its_own_roles_path(sandbox, without_programs):
    lacking = {"run": "true", "env": {"PATH": without_programs("mpirun")}}
    sandbox.recipe(roles={"a": {**lacking, "launcher": "mpi"}, "b": {"run": FOREVER}})
    assert "the image's own Open MPI" in sandbox.cli("run", code=1).stderr
    assert sandbox.status()["failure"]["role"] == "a"
