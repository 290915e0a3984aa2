"""Files that a snapshot leaves out: sending them all the same, and naming the rule."""

import shutil

import pytest

from kit.places import missing
from trainctl.testing.scripts import printed


@pytest.mark.examples
@pytest.mark.parametrize(
    ("ignore_file", "rule", "in_git", "name", "program"),
    [
        (".gitignore", "*.bin", True, "data/train.bin", "open('data/train.bin')"),
        (
            ".gitignore",
            "data/",
            False,
            "data/a b.txt",
            "import os; open(os.path.abspath('data/a b.txt'))",
        ),
        (".gitignore", "*.bin", True, "d[0]/a[1].bin", "open('d[0]/a[1].bin')"),
        (".gitignore", "*.bin", True, "a.bin", "import os; os.chdir('pkg'); open('../a.bin')"),
        (".git/info/exclude", "lib/", True, "lib/util.py", "import lib.util"),
        ("pkg/.gitignore", "_version.py", True, "pkg/_version.py", "from pkg import _version"),
        (".trainctlignore", "shards/**", True, "shards/0.tar", "import os; os.listdir('shards')"),
    ],
)
def test_the_advice_names_the_rule_and_its_cure_works(
    sandbox, ignore_file, rule, in_git, name, program
):
    if in_git:
        sandbox.git("init")
    for path, text in {ignore_file: f"# a\n{rule}\n", name: "", "pkg/__init__.py": ""}.items():
        sandbox.write(path, text)
    sandbox.write("train.py", program)
    sandbox.recipe(run=["python3", "train.py"])
    assert f"`{rule}` in {ignore_file}" in sandbox.cli("run", code=1).stderr
    pattern = sandbox.status()["failure"]["advice"].partition("add `")[2].partition("`")[0]
    sandbox.cli("run", "--set", f"code.include={pattern}", code=0)


def test_a_failure_that_has_nothing_to_do_with_ignored_files_names_no_rule(sandbox):
    for path, text in {
        ".gitignore": "build\n*.bin",
        "build/a": "",
        "d/a.bin": "",
        "d/b": "",
    }.items():
        sandbox.write(path, text)
    sandbox.recipe(run="echo \"the build of 'd' failed on d/b and absent.bin\"; exit 1")
    sandbox.cli("run", code=1)
    assert sandbox.status()["failure"]["advice"] == ""


def test_include_sends_what_it_names_and_nothing_that_is_never_sent(sandbox):
    sandbox.git("init")
    sandbox.write(".gitignore", "*.bin\n*.so\n.venv\n")
    sandbox.write(".trainctlignore", "data\n")
    for name in ("data/a.bin", "data/deep/b.bin", "other/c.bin", "x/y/k.so", "out/d.so", "key.so"):
        sandbox.write(name, "content")
    for name in ("pyvenv.cfg", "lib/e.so"):
        sandbox.write(f".venv/{name}", "")
    sandbox.recipe(
        code={"include": ["./data/*.bin", "*.so", "typo/*"]},
        persist=["out"],
        secrets={"KEY": {"file": "key.so"}},
        run="find . -name '*.bin' -o -name '*.so' | sort",
    )
    done = sandbox.cli("run", code=0)
    assert printed(done.stdout, 0) == ["./data/a.bin", "./x/y/k.so"]
    assert "'typo/*', which matches no file" in done.stderr


def test_a_git_source_brings_its_lfs_files_or_warns(sandbox):
    if not shutil.which("git-lfs"):
        missing("git-lfs is not installed")
    upstream = sandbox.write("../upstream/weights.bin", "the weights\n").parent.resolve()
    for words in ("init", "lfs install --local", "lfs track *.bin", "add .", "commit -m a"):
        sandbox.git(*words.split(), folder=upstream)
    sandbox.recipe(code={"git": upstream.as_uri()}, run="head -n 1 weights.bin")
    assert "Git LFS pointers in place of weights.bin" in sandbox.cli("run", code=0).stderr
    sandbox.git("lfs", "install", "--skip-repo")
    done = sandbox.cli("run", code=0)
    assert printed(done.stdout, 0) == ["the weights"] and "LFS" not in done.stderr
