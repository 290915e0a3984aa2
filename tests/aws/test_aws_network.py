"""The steps and wrappers as they are planned, run on a pretend node."""

import json
import os
import subprocess

import pytest

from aws.rig import planned, variables


def bash(rig, script, *args, before=":", **env):
    env = {
        "PATH": f"{rig.tools}:{os.environ['PATH']}",
        "TRAINCTL_DEVICE_ROOT": str(rig.root),
        "TRAINCTL_NODE_RANK": "0",
        "TRAINCTL_SPARE_PORT": "41000",
        "MASTER_ADDR": "10.0.0.1",
        **env,
    }
    command = ["bash", "-eo", "pipefail", "-c", f"{before}\n{script}", "test", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def run_step(rig, name, **settings):
    (step,) = [step for step in planned().steps["setup_network"] if step.name == name]
    warnings = rig.shared / "warnings"
    warnings.touch()
    done = bash(rig, step.run, TRAINCTL_WARNINGS=str(warnings), **settings)
    assert (done.returncode, done.stderr) == (0, "")
    return warnings.read_text()


def wrapper(name, **options):
    (found,) = [item for item in planned(options=options).wrappers if item.name == name]
    return found.run


def seen_by_worker(rig, script, **env):
    done = bash(rig, script, "env", "-0", **env)
    assert done.returncode == 0, done.stderr
    return dict(item.split("=", 1) for item in done.stdout.split("\0") if item)


def test_any_command_gets_the_efa_environment_but_never_over_the_users_or_the_nodes(sandbox, rig):
    sandbox.env["FI_EFA_FORK_SAFE"] = "from the node"
    sandbox.recipe(
        run=rig.recorder,
        procs_per_node=1,
        env={**rig.env, "FI_EFA_USE_DEVICE_RDMA": "0"},
        options={"machine": "trn1.32xlarge"},
    )
    rig.stand_in("lctl", '[ "$1" = get_param ] && echo 2000')
    assert "not allowed to tune Lustre" in sandbox.cli("run", code=0).stderr
    (record,) = rig.records("train")
    env = record["env"]
    assert {name: value for name, value in env.items() if name.startswith("FI_")} == {
        "FI_PROVIDER": "efa",
        "FI_EFA_USE_DEVICE_RDMA": "0",
        "FI_EFA_FORK_SAFE": "from the node",
    }
    assert env["NEURON_RT_ROOT_COMM_ID"] == f"{env['MASTER_ADDR']}:{env['TRAINCTL_SPARE_PORT']}"
    assert not {"CREATE_TB_LOGGER", "CHECKPOINT_CALLBACK", "COMPILE"} & env.keys()


def test_only_a_pod_with_its_own_network_is_told_its_interface():
    assert variables(planned())["CCOM_SOCKET_IFNAME"] == "eth0"
    for options in ({"host_network": True}, {"scheduler": "slurm"}):
        assert "CCOM_SOCKET_IFNAME" not in variables(planned(options=options))


def test_limits_that_may_not_be_raised_give_notes_and_stop_nothing(rig):
    refuse = "ulimit() { (($# == 1)) && echo 64; }"
    rig.stand_in("sed", "echo 0")  # No capabilities, whoever runs the test.
    notes = run_step(rig, "aws_trn.limits", before=refuse)
    assert "open-file limit from 64 to 65535" in notes
    assert "lock more than 64 KiB" in notes
    assert bash(rig, wrapper("aws_trn.ulimit"), "echo", "ran", before=refuse).stdout == "ran\n"


@pytest.mark.parametrize(("files", "calls"), [(1024, "-n 65535,"), (10**6, ""), ("unlimited", "")])
def test_workers_limits_are_raised_and_never_lowered(rig, files, calls):
    record = f'ulimit() {{ if (($# == 1)); then echo {files}; else printf "%s," "$*"; fi; }}'
    done = bash(rig, wrapper("aws_trn.ulimit"), "true", before=record)
    assert done.stdout == calls + "-l unlimited,"


@pytest.mark.parametrize(
    ("env", "before", "after"),
    [
        ({}, "", "41000"),
        ({}, "8080,9000-9010", "8080,9000-9010,41000"),
        ({}, "40000-42000", "40000-42000"),
        ({"TRAINCTL_SPARE_PORT": "25000"}, "", ""),
        ({"NEURON_RT_ROOT_COMM_ID": "head:48620"}, "", "48620"),
    ],
)
def test_the_port_is_reserved_only_where_needed_and_beside_others(rig, env, before, after):
    reserved = rig.settings / "ip_local_reserved_ports"
    reserved.write_text(before + "\n")
    assert run_step(rig, "aws_trn.port", **env) == ""
    assert reserved.read_text() == after + "\n"


def test_a_port_that_may_not_be_reserved_gives_a_note(rig):
    (rig.settings / "ip_local_reserved_ports").unlink()
    (rig.settings / "ip_local_reserved_ports").mkdir()  # Not even root can write to it.
    assert "not allowed to reserve port 41000" in run_step(rig, "aws_trn.port")


@pytest.mark.parametrize(
    ("current", "allowed", "tried", "noted"),
    [("2000", True, True, False), ("2000", False, True, True), ("64", False, False, False)],
)
def test_lustre_is_tuned_where_that_is_needed_and_allowed(rig, current, allowed, tried, noted):
    calls = rig.shared / "calls"
    rig.stand_in(
        "lctl",
        f'[ "$1" = get_param ] && echo {current} && exit\n'
        f'echo "$*" >{calls}; exit {int(not allowed)}',
    )
    assert ("not allowed to tune Lustre" in run_step(rig, "aws_trn.lustre")) == noted
    assert calls.exists() == tried
    assert not tried or calls.read_text() == "set_param osc.*.max_dirty_mb=64\n"


@pytest.mark.parametrize(
    ("flags", "result"),
    [
        ("", "--logical-nc-config=1"),
        ("--model-type transformer", "--model-type transformer --logical-nc-config=1"),
        ("-O1 --lnc 1", "-O1 --lnc 1"),
    ],
)
def test_the_compiler_gets_the_runtimes_logical_cores_beside_the_users_flags(rig, flags, result):
    script = wrapper("aws_trn.neuron", machine="trn2.48xlarge", lnc=1)
    env = seen_by_worker(rig, script, NEURON_CC_FLAGS=flags, NEURON_LOGICAL_NC_CONFIG="1")
    assert env["NEURON_CC_FLAGS"] == result


@pytest.mark.parametrize(("flags", "runtime"), [("--logical-nc-config=1", "2"), ("", "1")])
def test_a_step_that_changes_the_logical_cores_stops_the_worker(rig, flags, runtime):
    script = wrapper("aws_trn.neuron", machine="trn2.48xlarge")
    done = bash(rig, script, "true", NEURON_CC_FLAGS=flags, NEURON_LOGICAL_NC_CONFIG=runtime)
    assert done.returncode == 1
    assert "planned for lnc 2" in done.stderr


@pytest.mark.parametrize(
    ("env", "root"),
    [
        ({"MASTER_ADDR": "fd00::1"}, "[fd00::1]:41000"),
        ({"MASTER_ADDR": "job-0." + "a" * 60}, "10.0.0.7:41000"),
        ({"NEURON_RT_ROOT_COMM_ID": "a:1"}, "a:1"),
    ],
)
def test_the_collectives_root_is_one_that_neuron_reads_or_the_users(rig, env, root):
    rig.stand_in("getent", 'echo "10.0.0.7   $2"')
    assert seen_by_worker(rig, wrapper("aws_trn.neuron"), **env)["NEURON_RT_ROOT_COMM_ID"] == root


@pytest.mark.parametrize("aws_works", [True, False])
def test_docker_logs_in_to_ecr_on_each_node_with_the_password_in_no_argv(rig, aws_works):
    registry = "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
    plan = planned(options={"scheduler": "slurm", "container": "docker"}, image=f"{registry}/a:1")
    (script,) = [piece.node_setup for piece in plan.pieces if piece.node_setup]
    rig.stand_in("aws", 'echo "password for $4"' if aws_works else "exit 255")
    rig.stand_in("docker", f'printf \'["%s", "%s"]\' "$*" "$(cat)" >{rig.shared}/login')
    done = bash(rig, script)
    assert (done.returncode, "could not log in" in done.stderr) == (0, not aws_works)
    assert json.loads((rig.shared / "login").read_text()) == [
        f"login --username AWS --password-stdin {registry}",
        "password for eu-west-1" if aws_works else "",
    ]
