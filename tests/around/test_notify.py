import http.server
import json
import socket
import threading

import pytest

from trainctl.testing import eventually

PATH = "/hooks/T0P-s3cret"


class Webhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        assert (self.path, self.headers["Content-Type"]) == (PATH, "application/json")
        self.server.messages.append(json.loads(body))
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def webhook(sandbox):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.messages, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        sandbox.env["HOOK"] = f"http://127.0.0.1:{server.server_port}{PATH}"
        yield server
        server.shutdown()


def assert_url_is_nowhere(sandbox, done):
    stored = [path.read_bytes() for path in sandbox.state.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in data for data in (*stored, (done.stdout + done.stderr).encode()))


def test_a_restart_and_a_failure_are_posted_once_and_as_text(sandbox, webhook):
    name, label = "<!channel> `@all` & co", '"}, =1+1'
    sandbox.recipe(
        name=name,
        labels={"note": label},
        nodes=2,
        restarts=1,
        notify="HOOK",
        run='echo "$HOOK"; [ $RANK = 0 ] || exit $((3 + TRAINCTL_ATTEMPT))',
        finalize=['echo "$TRAINCTL_RESULT/$TRAINCTL_EXIT_CODE/$TRAINCTL_FAILURE"'],
    )
    done = sandbox.cli("run", code=4)
    assert done.stdout.count("failed/4/rank 1 on node 1 exited with code 4\n") == 2
    restarted, failed = eventually(lambda: webhook.messages[1:] and webhook.messages, "both posts")
    assert (restarted["event"], restarted["failure"]["exit_code"]) == ("restarted", 3)
    assert (failed["event"], failed["exit_code"], failed["attempts"]) == ("failed", 4, 2)
    assert (failed["name"], failed["labels"]) == (name, {"note": label})
    assert failed["text"].startswith(f"Run {failed['id']} `&lt;!channel&gt; '@all' &amp; co` of ")
    assert "s3cret" not in json.dumps(webhook.messages)
    assert_url_is_nowhere(sandbox, done)


def test_only_the_chosen_events_are_posted(sandbox, webhook):
    sandbox.recipe(
        restarts=1,
        notify={"url": "HOOK", "on": "succeeded"},
        env={"HTTP_PROXY": f"http://127.0.0.1:{webhook.server_port}", "NO_PROXY": "127.0.0.1"},
        run="[ $TRAINCTL_ATTEMPT = 1 ]",
        finalize=['echo "$TRAINCTL_RESULT/$TRAINCTL_EXIT_CODE/$TRAINCTL_FAILURE"'],
    )
    assert "succeeded/0/\n" in sandbox.cli("run", code=0).stdout
    assert [each["event"] for each in eventually(lambda: webhook.messages, "it")] == ["succeeded"]


@pytest.mark.parametrize("trouble", ["status 500", "redirects", "refused", "has not answered"])
def test_a_dead_webhook_only_warns(sandbox, webhook, trouble):
    webhook.status = 301 if trouble == "redirects" else 500
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if trouble == "has not answered":
            silent.listen()
        if trouble in ("refused", "has not answered"):
            sandbox.env["HOOK"] = f"http://127.0.0.1:{silent.getsockname()[1]}{PATH}"
        sandbox.recipe(notify="HOOK", run="true")
        done = sandbox.cli("run", code=0)
    assert trouble in done.stderr
    assert_url_is_nowhere(sandbox, done)


def test_a_url_that_is_pasted_missing_or_no_url_is_refused_unrepeated(sandbox):
    sandbox.recipe(run="true", notify={"url": f"https://chat.example{PATH}"})
    said = sandbox.cli("run", code=2).stderr
    assert "give the name of a variable" in said and "s3cret" not in said
    sandbox.recipe(run="true", notify="HOOK")
    assert "the secret HOOK is needed" in sandbox.cli("run", code=2).stderr
    sandbox.env["HOOK"] = f"file://{PATH}"
    assert "must be an http or https URL" in sandbox.cli("run", code=2).stderr


@pytest.mark.examples
def test_a_requeue_is_a_restart_and_no_ending(harness, webhook):
    harness.sandbox.recipe(
        nodes=2,
        notify="HOOK",
        run='touch "$SHARED/up-$RANK"; [ $TRAINCTL_ATTEMPT = 1 ] || sleep 600',
    )
    run_id = harness.submit()
    harness.await_files("up-0", "up-1")
    harness.kill_agent(run_id, 0)
    assert harness.sandbox.wait(run_id)["state"] == "succeeded"
    first, last = eventually(lambda: webhook.messages[1:] and webhook.messages, "both posts")
    assert (first["event"], first["failure"]["kind"]) == ("restarted", "node_lost")
    assert (last["event"], last["attempts"]) == ("succeeded", 2)
