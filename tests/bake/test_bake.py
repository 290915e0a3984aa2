import json
import os
import re
import subprocess
import venv

import pytest

import trainctl
from bake.dockerfiles import instructions
from bake.images import IMAGE
from released.release import Release
from trainctl.bake import dockerfile, in_image


def printed(sandbox, user=None, **keys):
    sandbox.recipe(**{"image": IMAGE, "run": ["true"], **keys})
    return dockerfile(trainctl.plan(trainctl.load_recipe(), offline=True), user)


def times_run(sandbox):
    return len((sandbox.root / "outside/count").read_text().splitlines())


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
    assert "not baked" not in text
    assert image.build(text) is None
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
    assert image.build(text) is None
    if change == "file":
        sandbox.write("requirements.txt", "new\n")
        done = sandbox.cli("run", code=0)
    else:
        done = sandbox.cli("run", "--set", "env.VERSION=new", code=0)
    assert ("got new old" if change == "file" else "got old new") in done.stdout
    assert "changed since then" in done.stdout


def use(image, code, env):
    """Run the image's only marker as the agent does."""
    (marker,) = (image.baked / "baked").iterdir()
    command = ["bash", "-eo", "pipefail", "-c", 'source "$0"; env', marker]
    env = {**env, "TRAINCTL_CODE_DIR": str(code)}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_ignored_files_stay_out_and_a_new_file_makes_the_step_stale(sandbox, image):
    sandbox.write(".trainctlignore", "*.key\n")
    sandbox.write("src/a.c", "a")
    private = sandbox.write("src/deploy.key", "private")
    text = printed(sandbox, compile=[{"run": "true", "bake": True, "inputs": ["src"]}])
    assert image.build(text) is None
    assert os.listdir(image.baked / "code/src") == ["a.c"]
    private.unlink()
    assert use(image, sandbox.project, sandbox.env).returncode == 0
    sandbox.write("src/b.c", "b")
    assert "src changed" in use(image, sandbox.project, sandbox.env).stderr


def test_an_edit_of_the_code_is_not_lost_when_the_step_is_skipped(sandbox, image):
    loader = sandbox.write("loader.py", "timeout=60\n")
    text = printed(sandbox, setup=[{"run": "sed -i s/60/600/ loader.py", "bake": True}])
    assert image.build(text) is None
    assert use(image, sandbox.project, sandbox.env).returncode == 0
    assert loader.read_text() == "timeout=600\n"


def test_inputs_come_from_a_git_source(sandbox, image):
    upstream = sandbox.write("../upstream/requirements.txt", "from-git\n").parent.resolve()
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        sandbox.git(*words, folder=upstream)
    step = {"run": "export GOT=$(cat *.txt)", "bake": True, "inputs": ["*.txt"]}
    text = printed(sandbox, code={"git": str(upstream)}, setup=[step])
    assert image.build(text) is None
    assert "GOT=from-git\n" in use(image, upstream, sandbox.env).stdout


def test_steps_are_baked_inside_the_activated_environment(sandbox, image):
    venv.create(folder := sandbox.root / "outside/venv")
    step = {"run": 'echo "$VIRTUAL_ENV" >"$COUNT"', "bake": True}
    text = printed(sandbox, activate={"venv": str(folder)}, setup=[step])
    assert image.build(text) is None
    assert (sandbox.root / "outside/count").read_text() == f"{folder}\n"
    assert len(os.listdir(image.baked / "baked")) == 1


@pytest.mark.parametrize("script", ["false; echo ok", "false | cat", "exit 3", "kill -9 $$"])
def test_a_failed_step_fails_the_build(sandbox, image, script):
    said = image.build(printed(sandbox, setup=[{"run": script, "bake": True}]))
    assert re.search(r'building at STEP "RUN .* build setup.1"', said)


def test_a_secret_reaches_the_step_and_stays_out_of_the_image(sandbox, image, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_private")
    secrets = {"HF_TOKEN": "hf_very_private"}
    step = {"run": 'echo "$HF_TOKEN" >"$COUNT"', "bake": True}
    text = printed(sandbox, secrets=["HF_TOKEN"], setup=[step])
    assert "very_private" not in text
    assert image.build(text, secrets=secrets) is None
    assert image.count.read_text() == "hf_very_private\n"
    saved = image.save(sandbox.root / "image.tar").read_bytes()
    assert b'echo "$HF_TOKEN"' in saved
    assert b"very_private" not in saved

    step = {"run": 'export INDEX="https://me:$HF_TOKEN@index.example"', "bake": True}
    text = printed(sandbox, secrets=["HF_TOKEN"], setup=[step])
    assert "exports a secret in INDEX" in image.build(text, secrets=secrets)


def test_steps_run_as_root_in_an_image_that_keeps_its_user(sandbox, buildah, image):
    base = f"{image.tag}-base"
    assert buildah.build(f"FROM {IMAGE}\nUSER 1000:100\n", base).returncode == 0
    step = {"run": 'echo $UID >"$COUNT"', "bake": True}
    assert image.build(printed(sandbox, image=base, user="1000:100", setup=[step])) is None
    assert image.count.read_text() == "0\n"
    user = buildah.run("inspect", "--type=image", "--format={{.OCIv1.Config.User}}", image.tag)
    assert user.stdout.strip() == "1000:100"


def test_any_text_and_the_largest_inputs_arrive_exactly(sandbox, image):
    data = os.urandom(2_000_000)
    (sandbox.project / "big.bin").write_bytes(data)
    odd = f"# $HOME ${{A:-b}} `x` '\"%41 %\\\n#\\\n\n#\t<<END\r \x7f é😀 {'é%' * 12_000}\n"
    step = {"run": f"{odd}test -s big.bin", "bake": True}
    text = printed(sandbox, setup=[step])
    assert max(map(len, text.splitlines())) < 65535  # BuildKit's limit
    assert image.build(text) is None
    assert (image.baked / "steps/setup.1.sh").read_bytes().decode() == step["run"] + "\n"
    assert (image.baked / "code/big.bin").read_bytes() == data


def test_an_image_that_the_release_baked_still_works(sandbox, image, tmp_path):
    release = Release(tmp_path / "release")
    release.install()
    step = {"run": 'echo >>"$COUNT"; export GOT=$(cat in.txt); echo made >out.txt', "bake": True}
    sandbox.write("in.txt", "old\n")
    sandbox.recipe(image=IMAGE, setup=[step], run='echo "$GOT $(cat out.txt)"')
    with release.as_client_of(sandbox):
        text = sandbox.cli("bake", code=0).stdout
    # This buildah cannot read the release's here-documents, so their files come from a context.
    context = tmp_path / "context"
    context.mkdir()

    def from_context(found):
        (context / str(found.start())).write_text(found[3])
        return f"COPY {found.start()} {found[2]}"

    text = re.sub(r"(?ms)^COPY <<'(\w+)' (\S+)\n(.*?)^\1$", from_context, text)
    assert image.build(text, context=context) is None
    assert "old made" in sandbox.cli("run", code=0).stdout
    assert times_run(sandbox) == 1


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
    assert [rest for word, rest in instructions(text) if word == "USER"][-2:] == [
        "root",
        "1000:100",
    ]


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
    assert list(instructions(result["text"])) == [("FROM", "nvcr.io/nvidia/pytorch:1")]
    assert "no step has `bake: true`" in done.stderr
