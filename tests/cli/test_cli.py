"""The commands that start and look after runs, through pipes."""

import json
import os
import signal

import pytest

import trainctl
from runs import scripted_scheduler

GO = 'until [ -e "$TRAINCTL_OUTPUT_DIR/go" ]; do sleep 0.05; done'


@pytest.fixture
def cluster(sandbox, monkeypatch):
    return scripted_scheduler.install(sandbox, monkeypatch)


def read_until(stream, text):
    seen = ""
    while text not in seen:
        line = stream.readline()
        assert line, f"no {text!r} in {seen!r}"
        seen += line
    return seen


def heed_ctrl_c():
    """A shell starts background commands, such as this test run may be, with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def release(run):
    open(os.path.join(run.info.output_dir, "go"), "w").close()


def test_help_lists_every_command_and_mistakes_exit_2(sandbox):
    text = sandbox.cli("--help", code=0).stdout
    names = "run render plan ls status logs cancel why report exec doctor init bake plugins schema"
    assert [name for name in [*names.split(), "clean"] if f"\n  {name} " not in text] == []
    assert sandbox.cli("--version", code=0).stdout.startswith("trainctl 0.")
    assert "did you mean 'status'" in sandbox.cli("stauts", code=2).stderr
    assert "put -- before" in sandbox.cli("exec", "abc", "ls", code=2).stderr


@pytest.mark.parametrize("words", [["status"], ["logs", "--tail", "x"], ["run", "missing.yaml"]])
def test_an_error_under_json_is_one_value_and_no_traceback(sandbox, words):
    done = sandbox.cli(*words, "--json", code=2)
    assert json.loads(done.stdout)["error"] in done.stderr
    assert "Traceback" not in done.stderr


def test_a_failed_run_and_what_is_asked_about_it(sandbox):
    script = 'echo "one $1"; echo two >&2; [ "$RANK" = 0 ] || { echo "bad batch"; exit 42; }'
    done = sandbox.cli("run", "--nodes", 2, "--", "bash", "-c", script, "-", "--json", code=42)
    lines = [line for line in done.stdout.splitlines() if line.startswith("[rank 1] ")]
    assert sorted(lines) == ["[rank 1] bad batch", "[rank 1] one --json", "[rank 1] two"]
    assert all(line.startswith(("[rank ", "[node ")) for line in done.stdout.splitlines())
    assert done.stderr.count("phase: train\n") == 1
    assert "\x1b" not in done.stderr

    why = sandbox.cli("why", code=0).stdout
    explanation, _, description = why.partition("The run:\n")
    assert explanation in done.stderr and "bad batch" in description
    assert explanation in sandbox.cli("logs", "-f", code=0).stderr
    assert "exit code 42" in why and "node 1, rank 1" in why and "| bad batch" in why
    assert "failed" in sandbox.cli("status", code=0).stdout
    assert "rank 1" in sandbox.cli("ls", code=0).stdout
    stamped = sandbox.cli("logs", "--rank", 1, "--tail", 1, "--timestamps", code=0).stdout
    (line,) = json.loads(sandbox.cli("logs", "--rank", 1, "-n", 1, "--json", code=0).stdout)
    assert stamped == f"{line['time']} [rank 1] {line['text']}\n"
    assert sandbox.cli("logs", "--tail", 0, "--json", code=0).stdout == "[]\n"
    assert "nothing to cancel" in sandbox.cli("cancel", code=0).stderr


def test_run_with_json_moves_the_jobs_output_to_stderr(sandbox):
    done = sandbox.cli("run", "--json", "--", "echo", "hello", code=0)
    assert json.loads(done.stdout)["state"] == "succeeded"
    assert "[rank 0] hello\n" in done.stderr


def test_every_line_is_drained_at_the_end(sandbox):
    stdout = sandbox.cli("run", "--", "seq", 200_000, code=0).stdout
    assert stdout == "".join(f"[rank 0] {number}\n" for number in range(1, 200_001))


def test_a_restart_is_told(sandbox):
    sandbox.recipe(restarts=1, run='[ "$TRAINCTL_ATTEMPT" = 1 ]')
    stderr = sandbox.cli("run", code=0).stderr
    assert stderr.count("restarting the workers: ") == 1
    assert "succeeded after 2 attempts" in stderr


@pytest.mark.parametrize("end", ["kill", "hang up", "close stdout"])
def test_the_end_of_a_client_does_not_harm_the_job(sandbox, end):
    sandbox.recipe(run=f"while :; do echo tick; sleep 0.05; done & {GO}")
    client = sandbox.start("run", start_new_session=True)
    read_until(client.stdout, "tick")
    if end == "close stdout":
        client.stdout.close()
        assert client.wait() == 141
        stderr = client.stderr.read()
        assert "goes on" in stderr and "Error" not in stderr
    else:
        os.killpg(client.pid, signal.SIGKILL if end == "kill" else signal.SIGHUP)
        client.wait()
    run = trainctl.find_run()
    release(run)
    assert run.wait().state == "succeeded"


def test_ctrl_c_waits_for_the_save_though_it_ended_the_reader_too(sandbox):
    save = 'echo saving; sleep 1; touch "$TRAINCTL_OUTPUT_DIR/saved"; exit'
    sandbox.recipe(run=f"trap '{save}' TERM; echo ready; while :; do sleep 0.1 || :; done")
    client = sandbox.start("run")
    read_until(client.stdout, "ready")
    client.stdout.close()
    client.send_signal(signal.SIGINT)
    assert client.wait() == 130
    assert os.path.exists(os.path.join(trainctl.find_run().info.output_dir, "saved"))


def test_resume_waits_for_every_run_that_uses_the_folder(sandbox):
    first = json.loads(sandbox.cli("run", "--json", "--", "true", code=0).stdout)
    sandbox.recipe(run="sleep 3600")
    second = sandbox.cli("run", "--detach", "--resume", first["id"], code=0).stdout.strip()
    assert trainctl.find_run(second).info.output_dir == first["output_dir"]
    for earlier in (first["id"], second):
        assert f"cancel {second}" in sandbox.cli("run", "--resume", earlier, code=2).stderr
    assert json.loads(sandbox.cli("cancel", "--json", code=0).stdout)["state"] == "cancelled"
    assert len(trainctl.list_runs()) == 2


def test_resume_goes_where_the_earlier_run_was(sandbox, cluster):
    sandbox.recipe(run=["true"], code="none")
    first = sandbox.cli("run", "-d", "-b", "scripted", code=0).stdout.strip()
    cluster.succeed()
    second = json.loads(sandbox.cli("run", "-d", "--json", "--resume", first, code=0).stdout)
    assert second["backend"] == "scripted"
    assert second["output_dir"].endswith(first)
    sandbox.target("other", {"backend": "scripted"})
    done = sandbox.cli("run", "-d", "-t", "other", "--resume", first, code=0)
    assert "starts from nothing" in done.stderr


def test_exec_and_a_forced_cancel(sandbox):
    sandbox.recipe(run='trap "" TERM; echo ready; sleep 3600', stop={"grace": "1h"})
    run_id = sandbox.cli("run", "--detach", code=0).stdout.strip()
    follower = sandbox.start("logs", "-f", "--tail", 5)
    read_until(follower.stdout, "ready")
    done = sandbox.cli("exec", "--", "bash", "-c", "echo $TRAINCTL_RUN_ID; exit 3", code=3)
    assert done.stdout == f"{run_id}\n"
    assert "is running" in sandbox.cli("cancel", "--no-wait", code=0).stderr
    assert "was cancelled" in sandbox.cli("cancel", "--force", run_id[:4], code=0).stderr
    assert "ready" not in follower.communicate()[0]


def test_following_outlasts_a_queue_and_a_silent_cluster(sandbox, cluster):
    cluster.set(reason="Priority")
    client = sandbox.start("run")
    told = read_until(client.stderr, "pending: Priority")
    cluster.set(reason="Resources")
    told += read_until(client.stderr, "pending: Resources")
    cluster.set(silent=True, state="running")
    told += read_until(client.stderr, "does not answer; still trying")
    note = '[event] {"type": "note", "time": 1, "node": %d, "text": "/dev/shm is small"}'
    cluster.log("[rank 0] meanwhile", note % 0, note % 1)
    cluster.set(silent=False)
    assert read_until(client.stdout, "meanwhile") == "[rank 0] meanwhile\n"
    cluster.log("[rank 0] last")
    cluster.succeed()
    assert client.stdout.read() == "[rank 0] last\n"
    told += client.stderr.read()
    assert client.wait() == 0
    once = ("pending: Priority", "still trying", "warning: /dev/shm is small")
    assert [told.count(text) for text in once] == [1, 1, 1]


def test_ctrl_c_only_detaches_from_a_cluster(sandbox, cluster):
    cluster.set(reason="Priority")
    client = sandbox.start("run", "--json", preexec_fn=heed_ctrl_c)
    read_until(client.stderr, "pending")
    client.send_signal(signal.SIGINT)
    status = json.loads(client.stdout.read())
    assert client.wait() == 130
    assert f"trainctl cancel {status['id']}" in client.stderr.read()
    assert "is pending: Priority" in sandbox.cli("why", code=0).stdout


def test_doctor_needs_no_recipe_and_submits_nothing(sandbox):
    assert json.loads(sandbox.cli("doctor", "--json", code=0).stdout)["ok"] is True
    assert trainctl.list_runs() == []
    sandbox.recipe(run="true", secrets=["NOT_SET_ANYWHERE"])
    assert "NOT_SET_ANYWHERE" in sandbox.cli("doctor", code=1).stdout
    sandbox.recipe(run="true", nodez=2)
    assert "nodes" in sandbox.cli("doctor", code=2).stderr


def test_doctor_fails_on_errors_and_not_on_warnings(sandbox, cluster):
    cluster.set(findings=[["queue", "warning", "busy"]])
    assert "warning queue: busy" in sandbox.cli("doctor", code=0).stdout
    cluster.set(findings=[["claim", "error", "unbound"]], no_login=True)
    stdout = sandbox.cli("doctor", code=1).stdout
    assert "the login has expired" in stdout and "error   claim: unbound" in stdout


def test_the_shell_completes_runs_backends_and_targets(sandbox, cluster):
    run = trainctl.submit(trainctl.plan(trainctl.load_recipe()))
    sandbox.target("prod", {"backend": "local"})
    expected = {"stat": "status", "logs ": run.id, "ls -t p": "prod", "run -b scr": "scripted"}
    for typed, word in expected.items():
        env = {
            "_TRAINCTL_COMPLETE": "bash_complete",
            "COMP_WORDS": f"trainctl {typed}",
            "COMP_CWORD": str(typed.count(" ") + 1),
        }
        assert sandbox.cli(env={**sandbox.env, **env}).stdout == f"plain,{word}\n"
