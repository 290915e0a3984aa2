import json
import os
import subprocess
import venv

import pytest

import trainctl
from bake.dockerfiles import build, instructions
from trainctl.bake import dockerfile, in_image

IMAGE = "registry.example/train:1"


@pytest.fixture
def image(sandbox):
    """What is /opt/trainctl in a built image. Jobs in this sandbox run "in" it."""
    sandbox.env["TRAINCTL_BAKED_DIR"] = str(sandbox.root / "image/baked")
    sandbox.env["COUNT"] = str(sandbox.root / "count")
    return sandbox.root / "image"


def printed(sandbox, user=None, **keys):
    sandbox.recipe(**{"image": IMAGE, "run": ["true"], **keys})
    return dockerfile(trainctl.plan(trainctl.load_recipe(), offline=True), user)


def times_run(sandbox):
    return len((sandbox.root / "count").read_text().splitlines())


def test_a_job_skips_baked_steps_and_keeps_their_exports_and_files(sandbox, image):
    sandbox.write("requirements.txt", "left-pad==1\n")
    sandbox.write("csrc/kernel.c", "int x;\n")
    install = """\
echo >>"$COUNT"
cat <<END
END
export PINNED="$(cat requirements.txt) $FLAVOUR 'a\\$b'" PATH="/opt/tools/bin:$PATH"
exit 0
"""
    kernel = 'echo >>"$COUNT"; cat csrc/*.c >csrc/kernel.so; echo "$PINNED" >>csrc/kernel.so'
    sandbox.recipe(
        image=IMAGE,
        nodes=2,
        env={"FLAVOUR": "cpu"},
        setup=[{"run": install, "bake": True}, "echo not baked"],
        compile=[{"run": kernel, "bake": True, "inputs": ["csrc"]}],
        run='echo "$PINNED|${PATH%%:*}|${PATH##*:}"; cat csrc/kernel.so',
    )
    text = sandbox.cli("bake", code=0).stdout
    assert next(instructions(text)) == ("FROM", IMAGE, None)
    assert "not baked" not in text
    assert build(text, image, sandbox.env) is None
    assert times_run(sandbox) == 2

    sandbox.env["PATH"] += ":/only/in/the/job"
    done = sandbox.cli("run", code=0)
    assert times_run(sandbox) == 2
    assert done.stdout.count("left-pad==1 cpu 'a$b'|/opt/tools/bin|/only/in/the/job\n") == 2
    assert done.stdout.count("int x;\n") == 2
    assert done.stdout.count("left-pad==1 cpu 'a$b'\n") == 2


@pytest.mark.parametrize("change", ["file", "variable"])
def test_a_stale_step_runs_again(sandbox, image, change):
    sandbox.write("requirements.txt", "old\n")
    step = {"run": 'export GOT="$(cat requirements.txt) $VERSION"', "bake": True}
    text = printed(sandbox, env={"VERSION": "old"}, setup=[step], run='echo "got $GOT"')
    assert build(text, image, sandbox.env) is None
    if change == "file":
        sandbox.write("requirements.txt", "new\n")
        done = sandbox.cli("run", code=0)
    else:
        done = sandbox.cli("run", "--set", "env.VERSION=new", code=0)
    assert ("got new old" if change == "file" else "got old new") in done.stdout
    assert "changed since then" in done.stdout


def use(image, code, env):
    """Run the image's only marker as the agent does."""
    (marker,) = (image / "baked").iterdir()
    command = ["bash", "-eo", "pipefail", "-c", 'source "$0"; env', marker]
    env = {**env, "TRAINCTL_CODE_DIR": str(code)}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_ignored_files_stay_out_and_a_new_file_makes_the_step_stale(sandbox, image):
    sandbox.write(".trainctlignore", "*.key\n")
    sandbox.write("src/a.c", "a")
    private = sandbox.write("src/deploy.key", "private")
    text = printed(sandbox, compile=[{"run": "true", "bake": True, "inputs": ["src"]}])
    assert build(text, image, sandbox.env) is None
    assert os.listdir(image / "code/src") == ["a.c"]
    private.unlink()
    assert use(image, sandbox.project, sandbox.env).returncode == 0
    sandbox.write("src/b.c", "b")
    assert "src changed" in use(image, sandbox.project, sandbox.env).stderr


def test_an_edit_of_the_code_is_not_lost_when_the_step_is_skipped(sandbox, image):
    loader = sandbox.write("loader.py", "timeout=60\n")
    text = printed(sandbox, setup=[{"run": "sed -i s/60/600/ loader.py", "bake": True}])
    assert build(text, image, sandbox.env) is None
    assert use(image, sandbox.project, sandbox.env).returncode == 0
    assert loader.read_text() == "timeout=600\n"


def test_inputs_come_from_a_git_source(sandbox, image):
    upstream = sandbox.write("../upstream/requirements.txt", "from-git\n").parent.resolve()
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        sandbox.git(*words, folder=upstream)
    step = {"run": "export GOT=$(cat *.txt)", "bake": True, "inputs": ["*.txt"]}
    text = printed(sandbox, code={"git": str(upstream)}, setup=[step])
    assert build(text, image, sandbox.env) is None
    assert "GOT=from-git\n" in use(image, upstream, sandbox.env).stdout


def test_steps_are_baked_inside_the_activated_environment(sandbox, image):
    venv.create(sandbox.root / "venv")
    step = {"run": 'echo "$VIRTUAL_ENV" >"$COUNT"', "bake": True}
    text = printed(sandbox, activate={"venv": str(sandbox.root / "venv")}, setup=[step])
    assert build(text, image, sandbox.env) is None
    assert (sandbox.root / "count").read_text() == f"{sandbox.root}/venv\n"
    assert len(os.listdir(image / "baked")) == 1


@pytest.mark.parametrize("script", ["false; echo ok", "false | cat", "exit 3", "kill -9 $$"])
def test_a_failed_step_fails_the_build_and_is_not_marked(sandbox, image, script):
    assert build(printed(sandbox, setup=[{"run": script, "bake": True}]), image, sandbox.env)
    assert not (image / "baked").exists()


def test_a_secret_reaches_the_step_and_stays_out_of_the_image(sandbox, image, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_private")
    secrets = {"HF_TOKEN": "hf_very_private"}
    step = {"run": 'echo "$HF_TOKEN" >"$COUNT"', "bake": True}
    text = printed(sandbox, secrets=["HF_TOKEN"], setup=[step])
    assert "very_private" not in text
    assert build(text, image, sandbox.env, secrets) is None
    assert (sandbox.root / "count").read_text() == "hf_very_private\n"

    step = {"run": 'export INDEX="https://me:$HF_TOKEN@index.example"', "bake": True}
    text = printed(sandbox, secrets=["HF_TOKEN"], setup=[step])
    assert b"exports a secret in INDEX" in build(text, image, sandbox.env, secrets).stderr
    assert not [f for f in image.rglob("*") if f.is_file() and b"very_private" in f.read_bytes()]


@pytest.mark.parametrize(
    ("name", "old", "new", "in_job", "expected"),
    [
        ("PATH", "/bin", "/a:/bin", "/x:/bin", "/a:/x:/bin"),
        ("PATH", "/bin", "/bin:/z", "/x:/bin", "/x:/bin:/z"),
        ("PATH", "/bin", "/a b:/bin:/z", "/x", "/a b:/x:/z"),
        ("LD_LIBRARY_PATH", None, "/a:", "/gib", "/a:/gib"),
        ("LD_LIBRARY_PATH", None, "/a", "", "/a"),
        ("CUDA_PATH", None, "/cuda", "/other", "/cuda"),
        ("LEVEL", "1", "12", "1", "12"),
        ("GONE", "x", None, "x", "unset"),
    ],
)
def test_a_baked_export_adds_to_the_jobs_own_paths(name, old, new, in_job, expected):
    script = f'{name}="$1"\n{in_image._export(name, old, new)}printf %s "${{{name}-unset}}"'
    assert subprocess.check_output(["bash", "-c", script, "-", in_job], text=True) == expected


def test_the_dockerfile_is_the_same_each_time_and_restores_the_user(sandbox):
    sandbox.write("requirements.txt", "x\n")
    keys = {"setup": [{"run": "cat requirements.txt", "bake": True}], "user": "1000:100"}
    text = printed(sandbox, **keys)
    os.utime(sandbox.project / "requirements.txt", (1, 1))
    assert printed(sandbox, **keys) == text
    assert [rest for word, rest, _ in instructions(text) if word == "USER"] == ["root", "1000:100"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"image": None}, "no image to build on"),
        ({"image": "/images/train.sif"}, "cannot start from"),
        ({"image": "a:1 AS b"}, "cannot start from"),
        ({"user": "me\nRUN x"}, "--user"),
        ({"setup": [{"run": "ls $TRAINCTL_OUTPUT_DIR", "bake": True}]}, "only a running job"),
        ({"setup": [{"run": "x", "bake": True, "inputs": ["absent"]}]}, "matches no file"),
        ({"setup": [{"run": "x", "bake": True}, {"run": "x", "bake": True}]}, "same script"),
        ({"setup": [{"run": "cat big.bin", "bake": True}]}, "list only the files"),
    ],
)
def test_what_cannot_be_baked_is_refused(sandbox, keys, message):
    if message == "list only the files":
        (sandbox.project / "big.bin").write_bytes(os.urandom(3 << 20))
    with pytest.raises(trainctl.UsageError, match=message):
        printed(sandbox, **keys)


def test_with_nothing_to_bake_it_says_so(sandbox):
    sandbox.recipe(image="docker://nvcr.io#nvidia/pytorch:1", run=["true"])
    done = sandbox.cli("bake", "--json", code=0)
    result = json.loads(done.stdout)
    assert result["steps"] == []
    assert list(instructions(result["text"])) == [("FROM", "nvcr.io/nvidia/pytorch:1", None)]
    assert "no step has `bake: true`" in done.stderr
