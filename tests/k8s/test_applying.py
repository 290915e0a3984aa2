"""`render --complete`, whose objects kubectl sends."""

import base64
import os
import time

import pytest

from k8s.harness import TARGET
from trainctl.testing import eventually

EVERY = ["job", *(pytest.param(n, marks=pytest.mark.matrix) for n in ("jobset", "pytorchjob"))]
EVERY += [pytest.param("trainjob", marks=pytest.mark.matrix)]


@pytest.mark.cluster
@pytest.mark.parametrize("scheduler", EVERY)
def test_the_objects_run_and_are_the_same_every_time(cluster, sandbox, scheduler):
    harness, began = cluster(scheduler), time.time()
    sandbox.write("t.py", "import os; print('rank', os.environ['RANK'], repr(os.environ['KEY']))")
    sandbox.recipe(nodes=2, run=["python3", "t.py"], secrets=["KEY"])
    sandbox.env["KEY"] = "hush-hush-1234"
    words = ("render", "-t", TARGET, "--complete", "--run-id", "nightly42")
    first = sandbox.cli(*words, code=0)
    assert "the secrets KEY are empty" in first.stderr
    assert base64.b64encode(b"hush-hush-1234").decode() not in first.stdout
    os.utime(sandbox.project / "t.py")
    sandbox.env["TRAINCTL_HOME"] = str(sandbox.root / "another-state")
    assert sandbox.cli(*words, code=0).stdout == first.stdout
    assert not harness.objects()

    harness.namespace.kubectl("apply", "--validate=strict", "--filename=-", stdin=first.stdout)
    there = ("-t", TARGET, "nightly42")
    eventually(lambda: sandbox.status(*there)["exit_code"] is not None, "the run's end")
    status = sandbox.status(*there)
    assert status["state"] == "succeeded" and status["created"] > began - 2
    assert "[rank 1] rank 1 ''" in sandbox.cli("logs", *there, code=0).stdout

    (sandbox.project / "large").write_bytes(os.urandom(400_000))
    assert "kubectl apply --server-side" in sandbox.cli(*words, code=0).stdout
    (sandbox.project / "large").write_bytes(os.urandom(1_100_000))
    assert "the objects can hold only" in sandbox.cli(*words, code=2).stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--complete"], "--complete is for Kubernetes"),
        (["--run-id", "abcd"], "goes with --complete"),
        (["--complete", "--run-id", "../x"], "small letters and digits"),
    ],
)
def test_what_cannot_be_rendered_whole_is_refused(sandbox, words, said):
    assert said in sandbox.cli("render", *words, "--", "true", code=2).stderr
