import os

import pytest

from trainctl.testing.scripts import printed


def test_exports_carry_over_but_cd_does_not_and_the_users_env_wins(sandbox):
    sandbox.write("sub/vendor.sh", "export FROM_VENDOR=yes LR=1 PATH=/vendor:$PATH; unset GONE\n")
    sandbox.env["GONE"] = "still here"
    setup = [
        "cd sub; source vendor.sh; hello() { echo function; }; export -f hello",
        "trap 'echo own trap' EXIT; export AFTER_TRAP=yes; set -x",
        "export EARLY=yes; exit 0",
        "set -a; ALL=yes",
        "sleep 3600 &",
    ]
    env = {"LR": "3e-4", "PATH": {"prepend": "/mine"}}
    script = 'echo "$FROM_VENDOR $AFTER_TRAP $EARLY $ALL $LR ${GONE-unset} $(hello)${!_trainctl*}"'
    script += '; echo "$PATH"; ls'
    sandbox.recipe(setup=setup, env=env, run=script)
    values, path, *files = printed(sandbox.cli("run", code=0).stdout, 0)
    assert values == "yes yes yes yes 3e-4 unset function"
    assert path == "/mine:/vendor:" + sandbox.env["PATH"]
    assert files == ["sub", "trainctl.yaml"]


def test_a_step_that_overruns_its_timeout_fails_and_is_gone(harness):
    harness.sandbox.recipe(setup=[{"run": "sleep 3600 & sleep 3600", "timeout": "1s"}], run="true")
    assert "did not finish within 1s" in harness.run(code=143).stderr
    assert harness.processes() == []


def test_a_failed_step_on_one_node_stops_the_others_steps(harness):
    script = 'if [ "$TRAINCTL_NODE_RANK" = 1 ]; then echo no compiler; exit 5; fi; sleep 3600'
    harness.sandbox.recipe(nodes=2, restarts=2, compile=[{"name": "cc", "run": script}], run="true")
    harness.run(code=5)
    status = harness.sandbox.status()
    assert (status["attempts"], status["failure"]["node"], status["failure"]["step"]) == (
        1,
        1,
        "cc",
    )
    assert status["failure"]["evidence"] == "no compiler"
    assert harness.processes() == []


def test_nodes_that_share_an_environment_take_turns_to_install(harness):
    install = 'mkdir "$SHARED/lock"; sleep 0.3; rmdir "$SHARED/lock"'
    meet = 'touch "$SHARED/$TRAINCTL_NODE_RANK"\n'
    meet += 'until [ -e "$SHARED/0" -a -e "$SHARED/2" ]; do sleep 0.1; done'
    harness.sandbox.recipe(nodes=3, setup=[install, {"run": meet, "parallel": True}], run="true")
    harness.run(code=0)


def test_outputs_are_cached_until_an_input_changes_or_the_cache_is_damaged(harness):
    box = harness.sandbox
    script = 'echo ran >> "$SHARED/count"; mkdir -p out; cp src/a.c out/a.so; ln -s a.so out/link'
    step = {"run": script, "scope": "once", "inputs": ["src"], "outputs": ["out"]}
    box.recipe(nodes=2, compile=[step], run=["cat", "out/link"])

    def run():
        built = printed(harness.run(code=0).stdout, 1)
        return built, (harness.shared / "count").read_text().count("ran")

    box.write("src/a.c", "one")
    assert run() == (["one"], 1)
    box.write("README", "not an input")
    assert run() == (["one"], 1)
    box.write("src/a.c", "two")
    assert run() == (["two"], 2)
    for pack in (box.state / "cache" / "steps").glob("*.tgz"):
        pack.write_bytes(pack.read_bytes()[:-9])
    assert run() == (["two"], 3)


def test_the_cache_never_stands_for_another_source_node_or_setting(sandbox):
    def step(run, inputs):
        return {"run": run, "inputs": [inputs], "outputs": [run.split()[-1]]}

    sandbox.write("src/a.c", "")
    (sandbox.project / "link").symlink_to("src")
    steps = [
        step("cat src/a.c > misspelt", "scr"),
        step("cat link/a.c > linked", "link"),
        step("echo $EXPORTED > exported", "trainctl.yaml"),
        step("echo $TRAINCTL_NODE_RANK > node", "trainctl.yaml"),
        step("echo $TRAINCTL_CODE_DIR $TRAINCTL_RUN_ID > cached", "trainctl.yaml"),
    ]
    setup = ["export EXPORTED=$(cat src/a.c)"]
    sandbox.recipe(nodes=2, setup=setup, compile=steps, run="cat misspelt linked exported node")
    for text in ("one", "two"):
        sandbox.write("src/a.c", text + "\n")
        done = sandbox.cli("run", code=0)
        assert printed(done.stdout, 1) == [text, text, text, "1"]
    assert "its input 'scr' matches nothing" in done.stderr
    assert "[node 1] step compile.5: its inputs are unchanged" in done.stdout


def test_nodes_that_share_a_folder_all_get_a_once_steps_outputs(sandbox):
    make = "mkdir out; for n in $(seq 500); do echo $n > out/$n; done"
    steps = [{"run": make, "scope": "once", "outputs": ["out"]}, "cat out/{1..500} > /dev/null"]
    sandbox.recipe(nodes=4, code="none", compile=steps, run="true")
    sandbox.cli("run", code=0)
    assert len(list((sandbox.project / "out").iterdir())) == 500


def test_a_step_may_empty_its_scratch_folder(sandbox):
    once = {"run": "echo built > out", "scope": "once", "outputs": ["out"]}
    sandbox.recipe(nodes=2, compile=[once, 'rmdir "$TRAINCTL_SCRATCH_DIR"'], run="cat out")
    assert printed(sandbox.cli("run", code=0).stdout, 1) == ["built"]


def test_a_large_output_goes_through_shared_storage(sandbox):
    step = {"run": "head -c 9000000 /dev/urandom > big", "scope": "once", "outputs": ["big"]}
    shared = 'ls "$TRAINCTL_ARTIFACTS_DIR/../.outputs" | wc -l'
    sandbox.recipe(nodes=2, compile=[step], run=f"cksum big; {shared}")
    stdout = sandbox.cli("run", code=0).stdout
    assert printed(stdout, 0) == printed(stdout, 1)
    assert printed(stdout, 1)[0].split()[1:] == ["9000000", "big"]
    assert printed(stdout, 1)[1].strip() == "1"
    assert list(sandbox.state.rglob("outputs*.tgz")) == []


def test_a_once_steps_exports_point_into_each_nodes_own_code(sandbox):
    step = {"run": 'export LIBRARY="$PWD/lib"', "scope": "once"}
    sandbox.recipe(nodes=2, compile=[step], run='echo "$LIBRARY"; pwd')
    library, cwd = printed(sandbox.cli("run", code=0).stdout, 1)
    assert library == os.path.join(cwd, "lib")


@pytest.mark.parametrize(("output", "code"), [("helper.so", 125), ("*.so", 0)])
def test_a_missing_output_fails_and_an_empty_glob_warns(sandbox, output, code):
    sandbox.recipe(compile=[{"run": "true", "outputs": [output]}], run="true")
    assert (
        f"made nothing that matches its output '{output}'" in sandbox.cli("run", code=code).stderr
    )


def test_a_failed_finalize_step_fails_a_run_that_had_succeeded(harness):
    finalize = [
        {"name": "upload", "run": "exit $((6 * TRAINCTL_NODE_RANK))"},
        {"run": 'touch "$SHARED/published"', "when": "success"},
        {"run": 'touch "$SHARED/cleaned"'},
    ]
    harness.sandbox.recipe(nodes=2, run="true", finalize=finalize)
    harness.run(code=6)
    assert harness.sandbox.status()["failure"]["step"] == "upload"
    assert [path.name for path in harness.shared.iterdir()] == ["cleaned"]


def test_a_service_that_exits_only_warns(harness):
    service = {"name": "board", "run": 'echo $$ > "$SHARED/pid"; exit 4'}
    wait = 'until [ -s "$SHARED/pid" ] && ! kill -0 "$(cat "$SHARED/pid")"; do sleep 0.1; done'
    harness.sandbox.recipe(services=[service], run=wait)
    assert "service board exited with code 4" in harness.run(code=0).stderr


def test_a_mount_is_at_its_variable_and_must_exist(sandbox):
    sandbox.recipe(mounts=["data"], run='ls "$TRAINCTL_MOUNT_DATA"')
    assert printed(sandbox.cli("run", "--mount", "data=.", code=0).stdout, 0) == ["trainctl.yaml"]
    assert "/no/such" in sandbox.cli("run", "--mount", "data=/no/such", code=2).stderr
