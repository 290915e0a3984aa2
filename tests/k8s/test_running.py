"""Jobs that start: their results, recovery and logs."""

import contextlib
import os
import pty
import re
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

import trainctl
from k8s.harness import TARGET
from trainctl.testing import eventually
from trainctl.testing.scripts import AWAIT_GO, FOREVER, READY, assert_nothing_left, printed

pytestmark = pytest.mark.cluster

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
RESTRICTED = {
    "spec": {
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 4321,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [
            {
                "name": "node",
                "securityContext": {
                    "readOnlyRootFilesystem": True,
                    "allowPrivilegeEscalation": False,
                    "capabilities": {"drop": ["ALL"]},
                },
            }
        ],
    }
}


def texts(run, **which):
    return [line.text for line in run.logs(**which)]


def test_tiny_gpt_ends_on_the_local_loss(tiny_gpt_loss, cluster, scheduler):
    harness = cluster(scheduler)
    shutil.copytree(EXAMPLES / "tiny-gpt", harness.sandbox.project, dirs_exist_ok=True)
    assert re.search(r"final loss (\S+)", harness.run(code=0).stdout)[1] == tiny_gpt_loss


def test_an_evicted_pod_restarts_the_whole_job(cluster, scheduler):
    harness = cluster(scheduler)
    first = f'[ "$TRAINCTL_ATTEMPT" = 1 ] || {{ {READY}; {FOREVER}; }}'
    script = f'echo "attempt $TRAINCTL_ATTEMPT"; {first}'
    harness.sandbox.recipe(nodes=2, run=script)
    run = harness.launch()
    harness.await_files("ready0", "ready1")
    host = harness.running_pod(run.id, 0)["spec"]["nodeName"]
    harness.preempt(run.id, 0)
    status = run.wait(200)
    assert [(failure.kind, failure.host) for failure in status.failures] == [("preempted", host)]
    assert list(status.hosts) == [harness.pods(run.id, n)[-1]["spec"]["nodeName"] for n in (0, 1)]
    assert (status.state, status.attempts) == ("succeeded", 2)
    for rank in (0, 1):  # the evicted pod's lines come from lasting storage
        assert texts(run, rank=rank) == ["attempt 0", "attempt 1"]


def test_the_time_limit_goes_on_when_node_0_is_replaced(cluster):
    harness = cluster(storage=False)  # so only the other node can carry the time on
    # Each attempt is shorter than the limit, and the two together are longer.
    first = f'[ "$TRAINCTL_ATTEMPT" != 0 ] || {{ sleep 20; {READY}; {FOREVER}; }}'
    harness.sandbox.recipe(nodes=2, run=f"{first}; sleep 20", time_limit="35s")
    run = harness.launch()
    harness.await_files("ready0", "ready1")
    harness.preempt(run.id, 0)
    status = run.wait(200)
    assert (status.state, status.failure and status.failure.kind) == ("failed", "time_limit")


@pytest.mark.parametrize("scheduler", ["jobset", "pytorchjob"])
def test_requeues_run_out(cluster, scheduler):
    harness = cluster(scheduler)
    harness.sandbox.recipe(run=f'touch "$SHARED/on$TRAINCTL_ATTEMPT"; {FOREVER}', requeues=1)
    run = harness.launch()
    for attempt in (0, 1):
        harness.await_files(f"on{attempt}")
        harness.kill_agent(run.id, 0)
    eventually(
        lambda: not any(p["status"]["phase"] != "Failed" for p in harness.pods(run.id)), "end"
    )
    status = run.wait(200)
    assert (status.state, status.failure.kind) == ("failed", "node_lost")
    assert not (harness.shared / "on2").exists()
    assert_nothing_left(harness, run.id)


def test_the_traceback_outlives_the_pod_that_printed_it(cluster):
    harness = cluster("pytorchjob", storage=False)
    harness.sandbox.write(
        "t.py", "import os, time\ntime.sleep(3600 * (os.environ['RANK'] == '0'))\n1/0"
    )
    harness.sandbox.recipe(nodes=2, run=["python3", "t.py"])
    run = harness.launch()

    def survivors():
        pods = harness.pods(run.id)
        # The operator deletes a pod that ends a moment after the first.
        going = any("deletionTimestamp" in pod["metadata"] for pod in pods)
        return not going and all(pod["status"]["phase"] == "Failed" for pod in pods) and pods

    # With no client watching, no pod stays to hold a device.
    pods = eventually(survivors, "every pod to end")
    for pod in pods[1:]:
        harness.namespace.kubectl("delete", "pod", pod["metadata"]["name"], "--ignore-not-found")
    assert "ZeroDivisionError" in harness.sandbox.wait(run.id)["failure"]["evidence"]
    assert "ZeroDivisionError" in harness.sandbox.cli("logs", run.id, code=0).stdout


def test_a_success_outlives_all_of_its_pods(cluster):
    """They go with their nodes, which an autoscaler removes soon after the job."""
    harness = cluster("trainjob", storage=False)
    # As much code as can travel with a job.
    (harness.sandbox.project / "table.bin").write_bytes(os.urandom(700 << 10))
    harness.sandbox.recipe(run="test -s table.bin")
    run = harness.launch()
    eventually(lambda: harness.objects("trainjobs")[0].get("status", {}).get("conditions"), "end")
    harness.namespace.kubectl("delete", "pods", "--all")
    assert run.status().state == "succeeded"


def test_a_stored_log_that_was_cut_short_does_not_hide_the_pods_own(cluster):
    harness = cluster()
    harness.sandbox.recipe(nodes=2, run='echo "from $RANK"')
    run = harness.launch()
    assert run.wait(200).state == "succeeded"
    for log in harness.shared.rglob("node0-*.log"):
        log.write_bytes(b"")
    harness.namespace.kubectl("delete", "pod", harness.pods(run.id, 1)[0]["metadata"]["name"])
    assert sorted(text for text in texts(run) if "from" in text) == ["from 0", "from 1"]


def test_a_second_machine_lists_reads_enters_and_cancels(cluster):
    harness = cluster("jobset", storage=False)
    harness.sandbox.recipe(nodes=2, env={"WHO": "me"}, run=f"echo up; {READY}; {FOREVER}")
    run_id, box = harness.launch().id, harness.sandbox
    harness.await_files("ready0", "ready1")
    for item in harness.objects():
        assert item["kind"] == "JobSet" or item["metadata"]["ownerReferences"]
    box.env["TRAINCTL_HOME"] = str(box.root / "other-machine")
    assert run_id in box.cli("ls", "-t", TARGET, code=0).stdout
    eventually(lambda: box.status("-t", TARGET, run_id)["state"] == "running", "it to run")
    assert printed(box.cli("logs", "-t", TARGET, run_id, code=0).stdout, 1) == ["up"]
    script = 'echo "$WHO $TRAINCTL_NODE_RANK $(cat)"; exit 9'
    words = ("exec", "-t", TARGET, "--node", 1, run_id, "--", "bash", "-c", script)
    client = box.start(*words, stdin=subprocess.PIPE)
    assert (client.communicate("typed", timeout=120)[0], client.returncode) == ("me 1 typed\n", 9)
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    shell = box.start("exec", "-t", TARGET, run_id, **streams)
    os.write(keyboard, b"[ -t 0 ] && exit 6; exit 1\n")
    assert shell.wait(120) == 6
    os.close(keyboard)
    os.close(terminal)
    box.cli("cancel", "-t", TARGET, run_id, code=0)
    assert trainctl.find_run(run_id).status().state == "cancelled"  # by the first machine's record
    eventually(lambda: not harness.objects(), "nothing to be left")


def test_large_code_goes_to_the_claim_once_and_runs_under_the_strictest_policy(cluster):
    harness = cluster(storage=False, pod_patch=RESTRICTED, mounted=False)
    space, box = harness.namespace, harness.sandbox
    harness.configure(workdir_claim=space.claim())
    space.kubectl("label", "ns", space.name, "pod-security.kubernetes.io/enforce=restricted")
    (box.project / "table.bin").write_bytes(os.urandom(3 << 20))
    box.recipe(nodes=2, run='echo "$(id -u) $(wc -c < table.bin)"; touch /tmp/x; ! touch /x 2>&-')
    sent = []

    def upload():
        sent.clear()
        run = harness.launch(progress=lambda what, done, total: sent.append(done))
        assert run.wait(200).state == "succeeded"
        return run

    run = upload()
    assert sent[-1] > 3 << 20
    blob = max((space.folder / ".trainctl/blobs").iterdir(), key=lambda p: p.stat().st_size)
    upload()
    assert sent == []
    blob.write_bytes(bytes(blob.stat().st_size))
    upload()
    assert sent[-1] == blob.stat().st_size

    space.kubectl("delete", "jobs", "--all", "--cascade=foreground")
    assert texts(run, rank=1) == [f"4321 {3 << 20}"]
    eventually(lambda: not harness.objects(), "the movers to be gone")


def test_the_mover_of_a_killed_client_goes_by_itself(cluster):
    harness = cluster(storage=False)
    harness.configure(workdir_claim=harness.namespace.claim())
    (harness.sandbox.project / "table.bin").write_bytes(os.urandom(2 << 20))
    harness.sandbox.recipe(run="true")
    # The client dies at the first report of progress, in the middle of a file.
    program = (
        "import os, trainctl\n"
        f"plan = trainctl.plan(trainctl.load_recipe(), target={TARGET!r})\n"
        "trainctl.submit(plan, progress=lambda *_: os._exit(9))\n"
    )
    assert subprocess.run(["python3", "-c", program]).returncode == 9
    assert [item["kind"] for item in harness.objects()] == ["Pod", "Job"]
    eventually(lambda: not harness.objects(), "the mover to go")
    assert [p.name for p in harness.namespace.folder.rglob("*") if p.stat().st_size > 1e5] == []


def test_a_secret_of_the_namespace_is_used_and_masked(cluster):
    harness = cluster(keys={"secrets": {"KEY": {"secret": "hf", "key": "token"}}})
    harness.namespace.kubectl(
        "create", "secret", "generic", "hf", "--from-literal=token=k8Jq2ZrT0v"
    )
    harness.sandbox.recipe(secrets=["KEY"], run='echo "${#KEY} $KEY"')
    (line,) = printed(harness.run(code=0).stdout, 0)
    assert line.startswith("10 ") and "k8Jq2ZrT0v" not in line


def test_running_out_of_memory_is_named(cluster):
    harness = cluster()
    harness.limit_memory(96)
    harness.sandbox.recipe(run=["python3", "-c", "b'x' * 10**9"], requeues=0)
    failure = harness.launch().wait(200).failure
    assert failure.kind == "oom"
    assert failure.host in harness.namespace.lab.nodes


@pytest.mark.parametrize("scheduler", ["job", "pytorchjob"])
def test_a_failed_init_container_is_the_cause(cluster, scheduler):
    stage = {"name": "stage", "command": ["bash", "-c", "echo no such bucket; exit 3"]}
    harness = cluster(scheduler, init_containers=[stage])
    harness.sandbox.recipe(run="true", requeues=1)
    failure = harness.launch().wait(200).failure
    assert (failure.step, failure.exit_code, failure.evidence) == ("stage", 3, "no such bucket")


def test_an_image_without_python_fails_at_once(cluster):
    harness = cluster("pytorchjob")
    (harness.shared / "env").write_text("PATH=/nowhere\n")
    container = {"name": "node", "env": [{"name": "BASH_ENV", "value": f"{harness.shared}/env"}]}
    harness.configure(pod_patch={"spec": {"containers": [container]}})
    harness.sandbox.recipe(run="true")
    failure = harness.launch().wait(200).failure
    assert (failure.kind, "needs bash and python3" in failure.advice) == ("image", True)


def test_a_large_job_shows_the_first_the_last_and_the_failing_node(cluster):
    harness = cluster()
    script = f'echo "I am $RANK"; {READY}; [ "$RANK" = 4 ] || {FOREVER}; {AWAIT_GO}; exit 5'
    harness.sandbox.recipe(nodes=9, run=script)
    client = harness.start()
    harness.await_files(*(f"ready{rank}" for rank in range(9)))
    # The failure deletes the other pods, and with them any line that has not been read.
    first = {client.stdout.readline(), client.stdout.readline()}
    assert first == {"[rank 0] I am 0\n", "[rank 8] I am 8\n"}
    (harness.shared / "go").touch()
    rest, stderr = client.communicate(timeout=200)
    # Only the verdict's marked copy may repeat the line, or stand in for it.
    shown = [re.findall(r"I am (\d)", part) for part in rest.split("these were its last lines")]
    assert shown in ([["4"]], [["4"], ["4"]], [[], ["4"]])
    assert client.returncode == 5
    assert "following nodes 0 and 8" in stderr


class Relay:
    """Passes connections on to the lab's API server, and can drop them all."""

    def __init__(self, address):
        self._address, self._sockets = address, []
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            try:
                pair = [self.listener.accept()[0], socket.create_connection(self._address)]
            except OSError:
                return
            self._sockets += pair
            for ends in (pair, pair[::-1]):
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def drop(self):
        while self._sockets:
            with self._sockets.pop() as end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_following_survives_dropped_connections(cluster):
    harness = cluster()
    path = harness.sandbox.root / "kubeconfig"
    config = yaml.safe_load(path.read_text())
    entry = config["clusters"][0]["cluster"]
    server = urlsplit(entry["server"])
    relay = Relay((server.hostname, server.port))
    entry["tls-server-name"] = server.hostname
    entry["server"] = f"https://127.0.0.1:{relay.listener.getsockname()[1]}"
    path.write_text(yaml.safe_dump(config))
    script = 'for i in $(seq 60); do echo "$i"; [ -e "$SHARED/go" ] || sleep 0.2; done; ' + AWAIT_GO
    harness.sandbox.recipe(nodes=2, run=script)
    client, seen = harness.start(), ""
    for line in client.stdout:
        seen += line
        if line in ("[rank 0] 3\n", "[rank 0] 9\n", "[rank 0] 15\n"):
            relay.drop()
        if line == "[rank 0] 25\n":
            (harness.shared / "go").touch()
    assert client.wait() == 0
    assert printed(seen, 0) == printed(seen, 1) == [str(number) for number in range(1, 61)]
    relay.listener.close()
    relay.drop()


def test_lines_that_the_kubelet_rotated_away_are_marked_or_fetched(cluster):
    harness = cluster()
    flood = "for i in range(14000): print(i, 'x' * 1000)"
    more = 'until [ -e "$SHARED/more" ]; do sleep 0.1; done; echo more'
    harness.sandbox.recipe(run=f'python3 -c "{flood}"; {READY}; {more}; {AWAIT_GO}; echo end')
    run = harness.launch()
    harness.await_files("ready0")
    name = harness.running_pod(run.id, 0)["metadata"]["name"]

    def rotated():
        return not harness.namespace.kubectl("logs", name, "--limit-bytes=2").startswith("0 ")

    eventually(rotated, "the kubelet to rotate the log")
    (harness.shared / "more").touch()  # The kubelet may have kept no line at all.
    eventually(lambda: "more" in texts(run), "the last line")
    # What the kubelet kept may begin with the rest of a line.
    assert any("lines are missing here" in text for text in texts(run)[:2])
    (harness.shared / "go").touch()
    assert run.wait(200).state == "succeeded"
    whole = [*map(str, range(14000)), "more", "end"]
    assert [text.split()[0] for text in texts(run, rank=0)] == whole
