"""The traps of starting Ray, and its failures."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import trainctl
from trainctl.testing import eventually
from trainctl.testing.scripts import assert_nothing_left

QUICK = {"TRAINCTL_RAY_HEAD_ARGS": "--include-dashboard=false"}
DRIVER = """\
import json, os, resource, signal, sys, time
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

shared, attempt = os.environ["SHARED"], os.environ["TRAINCTL_ATTEMPT"]
ray.init()
resources = ray.cluster_resources()

@ray.remote(num_cpus=0)
def view():
    print("the secret is", os.environ.get("KEY"), flush=True)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    return {"env": dict(os.environ), "files": files, "raylet": os.getppid()}

def views():
    places = [On(node["NodeID"], False) for node in ray.nodes()]
    found = ray.get([view.options(scheduling_strategy=place).remote() for place in places])
    return sorted(found, key=lambda each: each["env"]["TRAINCTL_NODE_RANK"])

def save(*_):
    time.sleep(3)
    open(f"{shared}/saved-by-{len(views())}", "w").close()
    os._exit(0)

seen = {"resources": resources, "env": dict(os.environ), "nodes": views()}
signal.signal(signal.SIGTERM, save)
name = f"{shared}/seen-{os.environ['TRAINCTL_RUN_ID']}-{attempt}"
with open(name + "~", "w") as file:
    json.dump(seen, file)
os.rename(name + "~", name)
while not os.path.exists(f"{shared}/go"):
    time.sleep(0.1)
sys.exit(int(sys.argv[1]) if len(views()) == len(seen["nodes"]) else 99)
"""


def submit(harness, code=0, **keys):
    harness.sandbox.write("driver.py", DRIVER)
    harness.sandbox.recipe(launcher="ray", run=["python3", "driver.py", code], **keys)
    return harness.submit()


def seen_by(harness, run_id, attempt=0):
    path = harness.shared / f"seen-{run_id}-{attempt}"
    eventually(lambda: path.exists() or harness.sandbox.status(run_id)["failure"], "the driver")
    assert path.exists(), harness.sandbox.cli("why", run_id).stdout
    return json.loads(path.read_text())


@pytest.mark.examples
def test_two_rays_on_one_host_keep_apart_and_take_no_work_from_strangers(harness):
    box = harness.sandbox
    long = box.root / ("long" * 20)  # No socket's path would fit under it.
    long.mkdir()
    box.env.update(TMPDIR=str(long), KEY="hush-hush-1234")
    first = submit(harness, 7, secrets=["KEY"])
    second = submit(harness, env=QUICK, secrets=["KEY"])
    seen, other = seen_by(harness, first), seen_by(harness, second)
    assert len(seen["nodes"]) == len(other["nodes"]) == 1
    token = seen["env"]["RAY_AUTH_TOKEN"]
    assert len(token) == 64 and token != other["env"]["RAY_AUTH_TOKEN"]

    def inside(script):
        return box.cli("exec", first, "--", "bash", "-c", script)

    port = re.search(rf"trainctl forward {first} (\d+):8265", box.cli("logs", first).stdout)[1]
    listening = inside("ss -ltnH").stdout
    assert re.findall(rf"(\S+):{port} ", listening) == ["127.0.0.1"]
    ask = (
        "import http.client, sys; link = http.client.HTTPConnection('127.0.0.1', %s); "
        "link.request('GET', '/api/jobs/', headers={'Authorization': 'Bearer ' + sys.argv[1]}); "
        "print(link.getresponse().status)"
    )
    answers = inside(f'for key in x $RAY_AUTH_TOKEN; do python3 -c "{ask % port}" $key; done')
    assert answers.stdout.split() in (["401", "200"], ["403", "200"])
    stranger = inside("RAY_AUTH_TOKEN=x python3 -c 'import ray; ray.init()'")
    assert stranger.returncode and "AuthenticationError" in stranger.stderr

    box.cli("cancel", "--force", second, code=0)
    (harness.shared / "go").touch()
    status = box.wait(first)
    assert (status["exit_code"], status["failure"]["node"]) == (7, 0)
    assert_nothing_left(harness, first)
    for each in (seen, other):
        assert not Path(each["nodes"][0]["env"]["TRAINCTL_SERVICE_DIR"]).parent.exists()
    assert not list(long.iterdir()) and not (box.home / ".ray").exists()
    stored = [path.read_bytes() for path in box.state.rglob("*") if path.is_file()]
    assert not any(text.encode() in data for text in (token, "hush-hush") for data in stored)
    logs = Path(status["output_dir"]).glob("artifacts/*/node0/services-attempt0/ray/worker-*.out")
    assert any("the secret is ***" in path.read_text() for path in logs)


@pytest.mark.examples
def test_a_raylet_that_dies_is_named_and_the_next_ray_starts_afresh(harness):
    run_id = submit(harness, nodes=2, restarts=1, env=QUICK, stop={"grace": "5s"})
    seen = seen_by(harness, run_id)
    os.kill(seen["nodes"][1]["raylet"], signal.SIGKILL)
    again = seen_by(harness, run_id, attempt=1)
    folders = {each["nodes"][0]["env"]["TRAINCTL_SERVICE_DIR"] for each in (seen, again)}
    assert len(folders) == len(again["nodes"]) == 2
    os.kill(again["nodes"][0]["raylet"], signal.SIGKILL)
    status = harness.sandbox.wait(run_id)
    failure = status["failure"]
    assert [(each["node"], each["step"]) for each in (*status["failures"], failure)] == [
        (1, "ray.node"),
        (0, "ray.node"),
    ]
    assert failure["host"] == os.uname().nodename
    assert "raylet.out: " in failure["evidence"] and "raylet has ended" in failure["evidence"]
    assert_nothing_left(harness, run_id)


@pytest.mark.cluster
@pytest.mark.parametrize("scheduler", ["slurm"])
def test_ray_gets_the_jobs_share_of_a_slurm_node_and_outlives_the_drivers_last_save(harness):
    harness.configure(gpus_per_node=2, cpus_per_node=3, memory="3G")
    harness.sandbox.env.update(PMIX_SERVER_URI="x", ROCR_VISIBLE_DEVICES="0,1")
    harness.configure(pass_env=["PMIX_SERVER_URI", "ROCR_VISIBLE_DEVICES"])
    env = {**QUICK, "OMPI_MCA_mine": "kept"}
    run_id = submit(harness, nodes=2, env=env, skip=["check.devices"])
    seen = seen_by(harness, run_id)
    resources = seen["resources"]
    assert (resources["CPU"], resources["GPU"]) == (6, 4)
    assert resources["object_store_memory"] <= 2 * 0.3 * (3 << 30)
    for each in (seen, *seen["nodes"]):
        foreign = [name for name in each["env"] if re.match("SLURM_|PMI|OMPI|ROCR|MASTER_", name)]
        assert foreign == ["OMPI_MCA_mine"]
    assert all(soft >= min(hard, 65535) for soft, hard in (n["files"] for n in seen["nodes"]))
    harness.sandbox.cli("cancel", run_id, code=0)
    assert (harness.shared / "saved-by-2").exists()
    assert_nothing_left(harness, run_id)


def test_an_image_without_ray_says_what_to_add(sandbox, without_programs):
    sandbox.recipe(
        nodes=2, restarts=3, launcher="ray", run="true", env={"PATH": without_programs("ray")}
    )
    assert "Add `ray[default]`" in sandbox.cli("run", code=1).stderr
    assert sandbox.status()["attempts"] == 1


def test_amd_gpus_are_named_as_ray_wants_them(sandbox):
    """The driver's own wrapper, as no such GPU is at hand."""
    sandbox.recipe(launcher="ray", run="true", image="i")
    options = {"gpu_vendor": "amd", "gpus_per_node": 2}
    (wrapper,) = trainctl.plan(
        trainctl.load_recipe(), backend="k8s", options=options, offline=True
    ).wrappers
    given = dict.fromkeys(("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "2,3")
    words = [shutil.which("bash"), "-c", wrapper.run, "wrapper", "env"]
    printed = subprocess.check_output(words, env={"PATH": sandbox.env["PATH"], **given}, text=True)
    assert re.findall(r"\w+_VISIBLE_DEVICES=.*", printed) == ["HIP_VISIBLE_DEVICES=2,3"]
