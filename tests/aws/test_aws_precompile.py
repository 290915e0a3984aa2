"""Compile, then train: real agents on `local`, around the stand-in for the Neuron tool."""

import os
import time
from pathlib import Path

import pytest

import trainctl
from aws.rig import planned, variables
from trainctl import UsageError
from trainctl.testing import eventually

pytestmark = pytest.mark.examples

CACHE = "NEURON_COMPILE_CACHE_URL"


@pytest.fixture
def submit(sandbox, rig):
    def submit(options=None, env=None, **keys):
        recipe = {
            "run": rig.recorder,
            "nodes": 2,
            "procs_per_node": 1,
            "env": {**rig.env, **(env or {})},
            "options": {
                "machine": "trn1.32xlarge",
                "precompile": "first",
                "precompile_args": [],
                **(options or {}),
            },
            **keys,
        }
        return trainctl.submit(trainctl.plan(trainctl.Recipe(recipe, sandbox.project)))

    return submit


def succeeded(run):
    status = run.wait()
    assert status.state == "succeeded", (status.failure, text_of(run))
    return status


def failure_of(run):
    status = run.wait()
    assert status.state == "failed", text_of(run)
    return status.failure


def text_of(run):
    return "\n".join(line.text for line in run.logs())


def lock_graph(cache, name, age=0):
    """As another job's compiler does. The stand-in's hash of no flags is d7517139."""
    lock = cache / f"neuronxcc-2.0/MODULE_{name}+d7517139/model.hlo_module.pb.lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    os.utime(lock, (time.time() - age,) * 2)
    return lock


def test_twice_uses_one_cache_keeps_it_and_never_resumes_from_garbage(submit, rig):
    args = ["--world_size", "4", "--log", "a b", "", "$(exit 1)'\n*", "--command=clean"]
    settings = {
        "options": {
            "precompile_args": args,
            "precompile_env": {"STEPS": "10 '$x"},
            "precompile_jobs": 3,
        },
        "env": {"GRAPHS": "forward step", "STEPS": "9000"},
        "run": [*rig.recorder, "--log_level", "debug"],
    }
    runs = [submit(**settings)]
    output = Path(succeeded(runs[0]).output_dir)
    runs.append(submit(**settings))
    succeeded(runs[1])

    extracted, trained = rig.records("extract"), rig.records("train")
    assert (len(extracted), len(trained)) == (4, 4)
    for record in extracted:
        assert record["argv"] == ["--log_level", "debug", *args]
        assert (record["env"]["STEPS"], record["env"]["WORLD_SIZE"]) == ("10 '$x", "2")
    for record in trained:
        assert (record["argv"], record["env"]["STEPS"]) == (["--log_level", "debug"], "9000")
        assert (record["graphs"], record["resumed"]) == (["cached", "cached"], False)
    assert (output / "checkpoint-0").read_text() == "train"
    (cache,) = {record["env"][CACHE] for record in extracted + trained}
    assert len(list(Path(cache).glob("*/*/model.neff"))) == 2
    assert rig.compiled() == ["forward", "step"]
    assert "compiling with 3 processes" in text_of(runs[0])


def test_only_fills_an_s3_cache_and_neither_trains_nor_finalizes(submit, rig, sandbox):
    run = submit(
        {"precompile": "only"},
        {CACHE: "s3://acme/cache"},
        finalize=['touch "$SHARED/finalized"'],
    )
    output = Path(succeeded(run).output_dir)
    assert len(list(rig.shared.glob("s3/acme/cache/*/*/model.done"))) == 1
    assert not rig.records("train")
    assert not (rig.shared / "finalized").exists()
    assert not list(output.rglob("checkpoint-*"))
    assert not list(sandbox.root.rglob("s3:"))


def test_extraction_follows_the_recipes_compile_steps_and_a_restart_does_not_repeat_it(submit, rig):
    run = submit(
        env={"EXIT_TRAIN_0": "7"},
        compile=['export BUILT="$TRAINCTL_OUTPUT_DIR/built"'],
        restarts=1,
        nodes=1,
    )
    assert succeeded(run).attempts == 2
    (extracted,), trained = rig.records("extract"), rig.records("train")
    assert extracted["env"]["BUILT"] == extracted["env"]["TRAINCTL_OUTPUT_DIR"] + "/built"
    assert [record["env"]["BUILT"] for record in trained] == [run.info.output_dir + "/built"] * 2


def test_a_node_that_compiles_longer_than_every_timeout_is_waited_for(submit, rig):
    run = submit(
        {"lock_timeout": "0.1s"}, {"GRAPHS_0": "step", "GRAPHS_1": "slow"}, hang_timeout="5s"
    )
    eventually(lambda: rig.compiled() == ["slow", "step"], "both nodes to compile")
    time.sleep(6)
    assert not rig.records("train")
    (rig.shared / "go").touch()
    succeeded(run)
    assert [record["graphs"] for record in rig.records("train")] == [["cached"]] * 2


def test_a_failed_graph_is_named_once_the_other_nodes_have_finished(submit, rig):
    cache = rig.shared / "cache"
    run = submit({"compile_cache": str(cache)}, {"GRAPHS_0": "slow", "GRAPHS_1": "bad"})
    eventually(lambda: "failed compilations: 1" in text_of(run), "node 1 to fail")
    (rig.shared / "go").touch()
    failure = failure_of(run)
    assert (failure.kind, failure.node) == ("step", 1)
    assert "1 of 1 graphs failed to compile" in failure.evidence
    assert "NCC_EVRF007" in failure.evidence
    assert "Failures are cached" in failure.advice
    assert list(cache.glob("*/MODULE_slow*/model.done"))
    assert not list(cache.rglob("*.lock"))
    assert not rig.records("train")


@pytest.mark.parametrize("url", ["{shared}/s3/acme/c", "s3://acme/c"])
def test_a_stale_lock_is_named_and_left_alone(submit, rig, url):
    lock = lock_graph(rig.shared / "s3/acme/c", "step", age=7200)
    run = submit({"compile_cache": url.format(shared=rig.shared)}, nodes=1)
    failure = failure_of(run)
    assert str(lock.relative_to(rig.shared / "s3")) in failure.evidence
    assert "delete the lock files" in failure.advice
    assert lock.exists()


def test_a_run_without_precompile_is_warned_of_old_locks_only(sandbox, rig):
    cache = rig.shared / "cache"
    old, new = lock_graph(cache, "old", age=7200), lock_graph(cache, "new")
    options = {"machine": "trn1.2xlarge", "compile_cache": str(cache)}
    sandbox.recipe(run="true", env=rig.env, options=options)
    warnings = sandbox.cli("run", code=0).stderr
    assert f"workers will hang on the old lock {old}" in warnings
    assert str(new) not in warnings


def test_a_graph_that_another_job_is_compiling_is_waited_for(submit, rig):
    lock = lock_graph(rig.shared / "cache", "step")
    run = submit({"compile_cache": str(rig.shared / "cache")}, nodes=1)
    eventually(lambda: f"waiting for {lock}" in text_of(run), "the node to wait")
    lock.with_name("model.done").touch()
    lock.unlink()
    succeeded(run)
    assert rig.records("train")[0]["graphs"] == ["cached"]


@pytest.mark.parametrize(
    ("options", "env", "code", "words"),
    [
        ({}, {"GRAPHS": ""}, 1, "must run at least one step on the XLA device"),
        ({}, {"EXIT_EXTRACT_0": "42"}, 42, "exited with 42 while its graphs were extracted"),
        ({"precompile": "only"}, {"GRAPHS": "lost"}, 1, "1 of 1 graphs were left uncompiled"),
        ({}, {"GRAPHS": "killer"}, 1, "a compile process died"),
        ({}, {"GRAPHS": "fatal"}, 1, "a compile process died"),
    ],
)
def test_faults_that_the_tool_hides_fail_the_run(submit, rig, options, env, code, words):
    failure = failure_of(submit(options, env, nodes=1))
    assert failure.exit_code == code
    assert words in failure.evidence + failure.advice
    assert not rig.records("train")


@pytest.mark.parametrize(
    "env",
    [
        {"NEURON_CC_FLAGS": "--cache_dir=./compiled"},
        {CACHE: {"expand": "${TRAINCTL_OUTPUT_DIR}/compiled"}},
        {CACHE: {"expand": "${TRAINCTL_CODE_DIR}/compiled"}},
    ],
)
def test_nothing_is_compiled_into_a_folder_that_extraction_throws_away(submit, rig, env):
    assert "which extraction throws away" in failure_of(submit(env=env, nodes=1)).evidence
    assert not rig.records("extract")


def test_training_starts_when_the_cache_is_better_than_the_tools_exit_code(submit, rig):
    run = submit(env={"GRAPHS": "noisy lost"}, nodes=1)
    succeeded(run)
    assert rig.records("train")[0]["graphs"] == ["cached", "missed"]
    assert "training will compile them" in text_of(run)


def test_an_image_without_the_tool_is_told_so(submit, rig):
    (rig.tools / "neuron_parallel_compile").unlink()
    failure = failure_of(submit(nodes=1, env={"PATH": "/usr/bin:/bin"}))
    assert "neuron_parallel_compile is not on PATH" in failure.evidence


def test_cancel_reaches_the_workers_inside_the_tool(submit, rig):
    script = 'trap \'touch "$SHARED/stopped"; exit\' TERM; touch "$SHARED/up"; sleep 600 & wait'
    run = submit(run=script, nodes=1)
    eventually((rig.shared / "up").exists, "the worker")
    run.cancel()
    assert run.wait().state == "cancelled"
    assert (rig.shared / "stopped").exists()


@pytest.mark.parametrize(
    ("options", "keys", "cache"),
    [
        ({"scheduler": "slurm", "workdir": "/fsx/me"}, {}, "/fsx/me/neuron-cache"),
        ({"compile_cache": "s3://acme/cache"}, {}, "s3://acme/cache"),
        ({"compile_cache": "fsx/cache"}, {"mounts": ["fsx"]}, "/mnt/fsx/cache"),
        ({"workdir_claim": None}, {"output_root": "fsx/runs"}, "/mnt/fsx/runs/neuron-cache"),
    ],
)
def test_where_the_cache_lies(sandbox, options, keys, cache):
    sandbox.target("site", {"mounts": {"fsx": {"claim": "fsx"}}})
    assert variables(planned(options=options, target="site", **keys))[CACHE] == cache


DOCKER = {"scheduler": "slurm", "container": "docker"}


@pytest.mark.parametrize(
    ("options", "env", "warned"),
    [
        ({"compile_cache": "/cache"}, {}, True),
        ({}, {"NEURON_CC_FLAGS": "-O1 --cache_dir /cache"}, True),
        (DOCKER, {CACHE: "/cache"}, True),
        ({"compile_cache": "/mnt/data/cache"}, {}, False),
        ({**DOCKER, "mounts": ["/nfs:/cache:rw"]}, {CACHE: "/cache/a"}, False),
        ({**DOCKER, "container": "none"}, {CACHE: "/cache"}, False),
    ],
)
def test_a_cache_that_would_go_with_the_container_is_warned_of(sandbox, options, env, warned):
    sandbox.target("site", {"mounts": {"data": {"path": "/mnt/data"}}})
    plan = planned(options=options, target="site", env=env, image="a:1", mounts=["data"])
    assert ("would go with the container" in " ".join(plan.warnings)) == warned


def test_a_command_that_spells_out_the_output_folder_is_warned_of_garbage():
    options = {"scheduler": "slurm", "precompile": "first", "precompile_args": []}
    plan = planned(options=options, output_dir="/fsx/a", run=["./train", "--save=/fsx/a/ckpt"])
    assert "extraction may save garbage" in " ".join(plan.warnings)


@pytest.mark.parametrize(("persist", "warned"), [([], True), (["checkpoints"], False)])
def test_a_working_folder_that_is_not_thrown_away_is_warned_of(persist, warned):
    plan = planned(options={"precompile": "first", "precompile_args": []}, persist=persist)
    assert ("shares training's working folder" in " ".join(plan.warnings)) == warned


def test_a_job_with_no_volume_renders_and_is_warned_that_its_cache_is_lost():
    plan = planned(options={"workdir_claim": None, "precompile": "first", "precompile_args": []})
    assert "kind: PyTorchJob" in trainctl.render(plan)
    assert "nothing that is compiled will outlast the job" in " ".join(plan.warnings)


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"precompile_args": None}, {}, "would run every training step"),
        ({"precompile_args": ["-n", 1]}, {"run": "cd a; ./b"}, "would drop precompile_args"),
        ({"precompile": "only", "workdir_claim": None}, {}, "set the option compile_cache"),
        ({"precompile_env": {"NEURON_CC_FLAGS": "-O1"}}, {}, "would miss the cache"),
        ({}, {"env": {"NEURON_CC_FLAGS": "--no_cache"}}, "remove --no_cache"),
        ({}, {"env": {"NEURON_EXTRACT_GRAPHS_ONLY": "0"}}, "may compute nothing"),
        ({"precompile": "only"}, {"skip": ["aws_trn.precompile_check"]}, "precompile needs"),
        ({"compile_cache": "/a"}, {"env": {CACHE: "/b"}}, "both place the cache"),
        ({"compile_cache": "/a"}, {"env": {"NEURON_CC_FLAGS": "--cache_dir=/b"}}, "both place"),
        ({"compile_cache": "cache"}, {}, "no absolute path or s3:// URL"),
        ({"compile_cache": "gs://acme"}, {}, "must be s3://BUCKET"),
        ({"compile_cache": "data/cache"}, {"mounts": ["data"]}, "read-only"),
    ],
)
def test_a_precompile_that_could_not_work_is_refused(sandbox, options, keys, message):
    sandbox.target("site", {"mounts": {"data": {"claim": "data", "read_only": True}}})
    options = {"precompile": "first", "precompile_args": [], **options}
    with pytest.raises(UsageError, match=message):
        planned(options=options, target="site", **keys)
