import json
import signal

import pytest

import trainctl
from trainctl import cancel_on_exit, sweep
from trainctl.actions.sweeping import plan_sweep
from trainctl.planning.resolve.written import Written
from trainctl.planning.sweeps import expand
from trainctl.runs.catalog import Catalog
from trainctl.testing import eventually
from trainctl.testing.harness import TARGET

SLURM = pytest.param("slurm", marks=pytest.mark.cluster)
SSH = pytest.param("ssh", marks=[pytest.mark.cluster, pytest.mark.matrix])


def runs_by_label(name):
    return {run.info.labels[name]: run for run in trainctl.list_runs() if name in run.info.labels}


def most_at_once(harness):
    now, most = 0, 0
    for line in (harness.shared / "order").read_text().split():
        now += 1 if line[0] == "+" else -1
        most = max(most, now)
    return most


def test_only_names_in_braces_are_filled_in_and_values_stay_as_they_are():
    kept = ["${lr}", "${{lr}}", '{"a": {"b": 1}}', "{a: b}", "{}", "{1,2}", "{0}", "{{ x }}"]
    words = [*kept, "{{other}}", '{"lr":{lr}}', "${X:-{lr}}", "{m.n}-{lr}"]
    written = Written(trainctl.Recipe({}), set={"env": {"A": "{lr}"}}, args=words)
    _, last = expand(written, {"lr": [1, 0.5], "m.n": [r"{lr}\1"]}, "id")
    filled = ["{other}", '{"lr":0.5}', "${X:-0.5}", r"{lr}\1-0.5"]
    assert [word.value for word in last.args.value] == [*kept, *filled]
    assert last.set["env"].value["A"].value == "0.5"


@pytest.mark.parametrize(
    ("values", "how", "words"),
    [
        ({"a": [1], "b": [1]}, {}, "b is not used"),
        ({"aa": [1]}, {}, "did you mean 'aa'"),
        ({"a": range(1001)}, {}, "1,001 runs"),
        ({"a": [1, 1]}, {}, "'1' twice"),
        ({"a": "12"}, {}, "needs a list"),
        ({"a": ["x", ""]}, {}, "none empty"),
        ({"sweep": [1]}, {}, "another name"),
        ({"a": [1, 2]}, {"max_parallel": 0}, "1 or more"),
        ({"a": [1, "many"]}, {"set": {"nodes": "{a}"}}, "many"),
        ({"a": [1, 2]}, {"set": {"output_dir": "out"}}, "share an output folder"),
    ],
)
def test_a_bad_sweep_starts_nothing(sandbox, values, how, words):
    with pytest.raises(trainctl.UsageError, match=words):
        sweep(trainctl.Recipe({"run": "true"}), values, args=["{a}"], **how)
    assert not trainctl.list_runs()


def test_a_sweep_says_how_each_run_ended(sandbox):
    flags = ["--sweep", "code=0,3", "--sweep", r"w=a\,b $x", "--set", "env.W={w}"]
    script = 'echo "${W}" > "$TRAINCTL_OUTPUT_DIR/w"; exit {code}'
    done = sandbox.cli("run", *flags, "--", "bash", "-c", script, code=3)
    header, good, bad = done.stdout.splitlines()
    runs = runs_by_label("code")
    assert header.split()[:4] == ["RUN", "code", "w", "STATE"]
    assert good.split()[:5] == [runs["0"].id, "0", "a,b", "$x", "succeeded"]
    assert "failed" in bad and "code 3" in bad
    assert f"sweep {runs['3'].info.labels['sweep']}: 1 succeeded, 1 failed" in done.stderr
    with open(runs["3"].info.output_dir + "/w") as file:
        assert file.read() == "a,b $x\n"


@pytest.mark.parametrize("harness", ["local", SLURM, SSH], indirect=True)
def test_runs_wait_for_a_success_and_for_their_turns_with_no_client(harness):
    first = harness.submit("--", "first")
    flags = ["--after", first, "--sweep", "n=a,b,c", "--max-parallel", 1, "--json"]
    ids = [run["id"] for run in json.loads(harness.submit(*flags, "--", "{n}"))["runs"]]
    a, b, c = map(trainctl.find_run, ids)
    eventually(lambda: f"waiting for run {first}" in a.status().reason, "the reason")
    (harness.shared / "go-first").touch()
    harness.await_files("started-a")
    b.cancel()  # which must not let the next one start early
    assert b.wait(180).state == "cancelled" and not b.status().reason
    assert c.status().state == "pending"
    (harness.shared / "go").touch()
    assert c.wait(180).state == "succeeded"
    assert (harness.shared / "order").read_text().split() == [
        sign + name for name in ("first", "a", "c") for sign in "+-"
    ]
    assert (harness.shared / "read-c").read_text() == "first\n"


@pytest.mark.parametrize("harness", ["local", SLURM], indirect=True)
@pytest.mark.parametrize("ending", ["cancelled", pytest.param("failed", marks=pytest.mark.matrix)])
def test_a_chain_is_cancelled_after_a_run_that_does_not_succeed(harness, ending):
    def start(*args, after=None):
        recipe = trainctl.load_recipe()
        return trainctl.submit(trainctl.plan(recipe, target=TARGET, args=args, after=after))

    # Its workers exit with 0 when they are told to stop.
    script = harness.sandbox.project / "gated.sh"
    script.write_text("trap 'exit 0' TERM\n" + script.read_text())
    first = start("first", 7)
    second = start("second", after=first)
    third = start("third", after=second)
    harness.await_files("started-first")
    first.cancel() if ending == "cancelled" else (harness.shared / "go").touch()
    for run, earlier in ((third, second), (second, first)):
        status = run.wait(180)
        assert (status.state, status.reason) == ("cancelled", f"run {earlier.id} did not succeed")
        assert not harness.leftovers(run.id)
    late = harness.run("--after", first.id, "--detach", "--", "late", code=143)
    assert f"was cancelled: run {first.id} did not succeed" in late.stderr
    assert [path.name for path in harness.shared.glob("started-*")] == ["started-first"]


@pytest.mark.cluster
@pytest.mark.parametrize("harness", ["k8s"], indirect=True)
def test_on_kubernetes_the_client_waits(harness):
    first = harness.submit("--", "first")
    flags = ["--after", first, "--sweep", "n=a,b c", "--max-parallel", 1]
    assert "leave --detach out" in harness.run(*flags, "-d", "--", "{n}", code=2).stderr
    assert "another cluster" in harness.sandbox.cli("run", "--after", first, code=2).stderr
    client = harness.start(*flags, "--json", "--", "{n}")
    assert any("trainctl waits here" in line for line in client.stderr)
    assert len(trainctl.list_runs()) == 1
    (harness.shared / "go").touch()
    runs = json.loads(client.communicate(timeout=240)[0])["runs"]
    assert [(run["labels"]["n"], run["state"]) for run in runs] == [
        ("a", "succeeded"),
        ("b c", "succeeded"),
    ]
    assert client.returncode == 0 and most_at_once(harness) == 1
    assert (harness.shared / "read-b c").read_text() == "first\n"


@pytest.mark.cluster
@pytest.mark.parametrize("harness", ["slurm"], indirect=True)
def test_a_sweep_that_breaks_off_says_which_runs_exist(harness):
    harness.stand_in(
        "sinfo", f'echo >> "{harness.shared}/asked"; exec {harness.lab.bin}/sinfo "$@"'
    )
    harness.stand_in(
        "sbatch",
        'grep -q \'"n":"c"\' job.sh && { echo "over the limit" >&2; exit 1; }\n'
        f'exec {harness.lab.bin}/sbatch --hold "$@"',
    )
    said = harness.run("--sweep", "n=a,b,c,d", "-d", "--", "{n}", code=125).stderr
    runs = runs_by_label("n")
    assert "over the limit" in said and "after 2 of its 4 runs" in said
    assert f"these exist: {runs['a'].id} {runs['b'].id}\n" in said
    assert len(harness.queued()) == 2 and runs["c"].status().state == "failed"
    assert (harness.shared / "asked").read_text() == "\n"


@pytest.mark.parametrize(
    ("harness", "flags", "number"),
    [
        ("local", ["--sweep", "n=a,b", "--max-parallel", 1, "--", "{n}"], signal.SIGTERM),
        ("local", ["--", "a"], None),
        pytest.param("slurm", ["--", "a"], signal.SIGINT, marks=pytest.mark.cluster),
        pytest.param(
            "k8s", ["--", "a"], signal.SIGHUP, marks=[pytest.mark.cluster, pytest.mark.matrix]
        ),
    ],
    indirect=["harness"],
)
def test_cancel_on_exit_leaves_no_run_behind(harness, flags, number):
    client = harness.start("--cancel-on-exit", *flags)
    harness.await_files("started-a")
    if "--sweep" in flags:
        assert any(line.startswith("sweep ") for line in client.stderr)
    client.send_signal(number) if number else client.stdout.close()
    assert client.wait(180) == 128 + (number or signal.SIGHUP)
    assert {run.wait(180).state for run in trainctl.list_runs()} == {"cancelled"}
    assert not (harness.shared / "started-b").exists()


def test_the_api_sweeps_and_cancels_on_an_error(harness):
    started = sweep(trainctl.load_recipe(), {"n": ["a", "b"]}, target=TARGET, args=["{n}"])
    (harness.shared / "go-a").touch()
    with pytest.raises(TimeoutError), cancel_on_exit(started):
        started.runs[0].wait(180)
        started.wait(0)
    assert [status.state for status in started.wait(180)] == ["succeeded", "cancelled"]


@pytest.mark.cluster
@pytest.mark.matrix
@pytest.mark.parametrize("harness", ["slurm"], indirect=True)
def test_a_chain_waits_through_requeues_and_is_explained_once_slurm_forgets(harness):
    first = harness.submit("--", "first")
    second = harness.submit("--after", first, "--", "second")
    third = harness.submit("--after", second, "--", "third")
    harness.await_files("started-first")
    (harness.shared / "started-first").unlink()
    harness.lab.slurm("scontrol", "requeue", harness.job_id(first))
    eventually(lambda: harness.job_field(first, "State") == "PENDING", "the requeue")
    harness.lab.slurm("scontrol", "update", f"JobId={harness.job_id(first)}", "StartTime=now")
    harness.await_files("started-first")
    assert harness.job_field(second, "State") == "PENDING"
    (harness.shared / "go-first").touch()
    harness.await_files("started-second")
    harness.lab.slurm("scancel", harness.job_id(second))
    eventually(lambda: not harness.queued(), "an empty queue")
    harness.stand_in("squeue", "echo 'Invalid job id specified' >&2; exit 1")
    harness.stand_in("sacct", "exit 1")
    status = harness.sandbox.status(third)
    assert (status["state"], status["reason"]) == ("cancelled", f"run {second} did not succeed")
    assert f"run {second} did not succeed" in harness.sandbox.cli("why", third).stdout
    (harness.bin / "squeue").unlink()
    (harness.shared / "go").touch()
    harness.run("--after", first, "--sweep", "n=1,2,3,4,5,6,7,8", "--", "{n}", code=0)
    assert (harness.shared / "read-8").read_text() == "first\n"


@pytest.mark.cluster
@pytest.mark.parametrize("harness", ["slurm"], indirect=True)
def test_a_job_that_slurm_lets_go_too_early_does_not_start(harness):
    harness.configure(sbatch_args=["--hold"])
    first = harness.submit("--", "first")
    harness.configure(sbatch_args=None)
    second = harness.submit("--after", first, "--", "second")
    harness.lab.slurm("scontrol", "update", f"JobId={harness.job_id(second)}", "Dependency=")
    status = trainctl.find_run(second).wait(180)
    assert (status.state, status.reason) == ("cancelled", f"run {first} did not succeed")
    assert not (harness.shared / "started-second").exists()


def test_a_sweeps_runs_share_one_discovery_and_one_snapshot(sandbox):

    sandbox.recipe(run=["echo"])
    written = Written(trainctl.load_recipe(), set={"env.N": "{n}"}, args=["{n}"])
    first, *others = plan_sweep(written, {"n": [1, 2, 3]}, "id", Catalog(warn=print))
    assert first.code and len(others) == 2
    assert all(plan.site is first.site and plan.code is first.code for plan in others)
