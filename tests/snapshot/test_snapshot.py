"""Which files of a working tree a snapshot holds."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from snapshot.trees import commit, contents, empty, git, restore, shipped, write
from trainctl.errors import UsageError
from trainctl.snapshot import Tree, limits, store_bytes, take_snapshot

pytestmark = pytest.mark.usefixtures("own_git_settings")


def test_the_working_tree_is_taken_as_git_sees_it(code, home):
    commit(code, {".gitignore": "*.log\n", **empty("edited", "deleted", "forced.log")})
    write(code, {"edited": "new", **empty("new/[a]/file", "new/x.log", ":odd/file", "x.log")})
    (code / "deleted").unlink()
    (code / "link").symlink_to("edited")
    os.mkfifo(code / "fifo")
    snapshot = take_snapshot([Tree(code)], home)
    assert contents(snapshot, home) == {
        ".gitignore": "*.log\n",
        "edited": "new",
        "link": "-> edited",
        **empty("forced.log", "new/[a]/file", ":odd/file"),
    }
    assert (snapshot.files, snapshot.size, snapshot.warnings) == (6, 15, ())


def test_tracked_paths_may_have_changed_their_kind(code, home):
    commit(code, empty("was-file", "now-link/a", "now-file/a", "now-fifo"))
    (code / "now-link").rename(code / "moved")
    (code / "now-link").symlink_to("moved")
    shutil.rmtree(code / "now-file")
    (code / "was-file").unlink()
    (code / "now-fifo").unlink()
    os.mkfifo(code / "now-fifo")
    write(code, empty("was-file/a", "now-file"))
    assert shipped(code, home) == {
        "now-link": "-> moved",
        **empty("was-file/a", "moved/a", "now-file"),
    }


def test_submodules_and_nested_repositories_bring_their_own_view(code, home, tmp_path):
    commit(tmp_path / "library", {"a": "", ".gitignore": "*.o"})
    commit(code, empty("main"))
    git(code, "submodule", "-q", "add", tmp_path / "library", "sub")
    for nested in ("nested", "vendor/nested"):
        commit(code / nested, {".gitignore": "*.o"})
    write(code, {"sub/a": "edited", **empty("sub/new", "sub/a.o", "nested/b", "nested/b.o")})
    files = shipped(code, home)
    assert files["sub/a"] == "edited"
    assert set(files) == {
        *("main", ".gitmodules", "sub/a", "sub/new", "sub/.gitignore"),
        *("nested/b", "nested/.gitignore", "vendor/nested/.gitignore"),
    }
    git(code, "submodule", "-q", "deinit", "-f", "sub")
    (warning,) = take_snapshot([Tree(code)], home).warnings
    assert "submodule sub is not initialised" in warning


@pytest.mark.parametrize("folder", ["tracked", "untracked/deep", "ignored", "ignored/deep"])
def test_any_subfolder_of_a_repository_can_be_the_code(code, home, folder):
    commit(code, {".gitignore": "/ignored\n", "tracked/a": ""})
    write(code / folder, {".gitignore": "*.o", **empty("a", "b/c", "b/c.o")})
    assert set(shipped(code / folder, home)) == {".gitignore", "a", "b/c"}


@pytest.fixture(params=["repository", "plain folder", "no git"])
def any_code(request, code, monkeypatch):
    if request.param == "plain folder":
        return write(code, empty("main"))
    commit(code, empty("main"))
    if request.param == "no git":
        monkeypatch.setenv("PATH", "")
    return code


def test_ignore_files_apply_with_or_without_git(any_code, home):
    rules = {
        ".gitignore": "*.log\nbuild/\ndata/**\n!data/keep\n!\n",
        "src/.gitignore": "!wanted.log\n/here\n",
        ".trainctlignore": "\ufeff/main\r\ndocs/\r\n",
        "src/.trainctlignore": "*.bin\n",
    }
    kept = empty("src/wanted.log", "src/deep/here", "src/build", "data/keep", "a.bin")
    ignored = empty("a.log", "src/a.log", "src/here", "build/a", "data/a", "docs/a", "src/a.bin")
    assert set(shipped(write(any_code, rules | kept | ignored), home)) == {*rules, *kept}


def test_outputs_state_and_environments_are_left_out(any_code):
    home = any_code / "state"
    write(any_code, empty("outputs/a", "outputs2", "runs/a", "x/env/pyvenv.cfg", "x/env/lib/a"))
    store_bytes(b"earlier", home)
    files = shipped(any_code, home, exclude=["./outputs/"], exclude_folders=[any_code / "runs"])
    assert set(files) == {"main", "outputs2"}


def test_a_tracked_environment_is_kept(code, home):
    commit(code, empty("fixture/pyvenv.cfg", "fixture/a"))
    assert set(shipped(code, home)) == {"fixture/pyvenv.cfg", "fixture/a"}


def test_the_callers_git_variables_do_not_mislead(code, home, tmp_path, monkeypatch):
    commit(tmp_path / "other", empty("other"))
    commit(code, {".gitignore": "*", "a": ""})
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other/.git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "other/.git/index"))
    for tree in (Tree(code), Tree(git=str(code))):
        assert set(contents(take_snapshot([tree], home), home)) == {".gitignore", "a"}


def test_links_that_leave_the_code_draw_a_warning(code, home):
    write(code, empty("src/a"))
    for name, target in {"src/in": "../src/a", "src/up": "../../x", "data": "/data"}.items():
        (code / name).symlink_to(target)
    (warning,) = take_snapshot([Tree(code)], home).warnings
    assert warning.endswith(": data -> /data, src/up -> ../../x")


def test_an_overlay_wins_whatever_lay_there(code, home, tmp_path):
    write(code, empty("lib/same", "lib/kept", "lib/folder/a", "lib/file"))
    upper = {"same": "upper", "folder": "upper", "file/a": "upper"}
    trees = [Tree(code), Tree(write(tmp_path / "upper", upper | empty("out/a")), to="lib")]
    snapshot = take_snapshot(trees, home, exclude=["lib/out"])
    assert contents(snapshot, home) == {"lib/kept": ""} | {f"lib/{p}": "upper" for p in upper}
    assert snapshot.files == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"to": "a/../../b"}, "inside the code's root"),
        ({"to": "/b"}, "inside the code's root"),
        ({"path": Path("no such folder")}, "not a folder"),
        ({"git": "--version"}, "not a git URL"),
        ({"git": "repository", "ref": "--all"}, "not a git ref"),
    ],
)
def test_a_bad_tree_is_refused(home, fields, message):
    with pytest.raises(UsageError, match=message):
        take_snapshot([Tree(**fields)], home)


def test_too_many_bytes_are_refused_before_packing(code, home):
    with open(write(code, empty("data/weights.pt", "a")) / "data/weights.pt", "wb") as file:
        file.truncate(3 * 1024**3)
    with pytest.raises(UsageError, match=r"(?s)3.0 GiB  data/weights.pt.*\.trainctlignore"):
        take_snapshot([Tree(code)], home)
    assert not (home / "blobs").exists()


def test_too_many_files_are_refused(any_code, home, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES", 10)
    write(any_code, empty(*(f"images/{number}" for number in range(30))))
    with pytest.raises(UsageError, match=r"(?s)more than 10 files.*images/"):
        take_snapshot([Tree(any_code)], home)


names = st.one_of(
    st.text(st.characters(exclude_characters="/\0", codec="utf-8"), min_size=1, max_size=50),
    st.sampled_from(["-a", " ", "a\nb", "*", "a\\b", "n" * 200, os.fsdecode(b"\xff")]),
).filter(lambda name: name not in (".", "..", ".git", ".gitignore", ".trainctlignore"))
file_modes = st.sampled_from([0o644, 0o755, 0o600, 0o444])
leaves = st.tuples(st.binary(), file_modes) | st.lists(names, min_size=1, max_size=3).map("/".join)
folders = st.dictionaries(
    names, st.recursive(leaves, lambda inner: st.dictionaries(names, inner), max_leaves=8)
)


def plant(folder, tree):
    folder.mkdir()
    for name, node in tree.items():
        if isinstance(node, dict):
            plant(folder / name, node)
        elif isinstance(node, str):
            os.symlink(node, folder / name)
        else:
            (folder / name).write_bytes(node[0])
            (folder / name).chmod(node[1])


def survey(path):
    if path.is_symlink():
        return os.readlink(path)
    if path.is_dir():
        return {child.name: survey(child) for child in path.iterdir()}
    return path.read_bytes(), path.stat().st_mode & 0o777


def without_empty_folders(node):
    if not isinstance(node, dict):
        return node
    children = {name: without_empty_folders(child) for name, child in node.items()}
    return {name: child for name, child in children.items() if child != {}}


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(tree=folders)
def test_any_file_tree_survives(tmp_path, home, tree):
    code = Path(tempfile.mkdtemp(dir=tmp_path)) / "code"
    plant(code, tree)
    assert survey(restore(take_snapshot([Tree(code)], home), home)) == tree
    git(code, "init", "-q")
    assert survey(restore(take_snapshot([Tree(code)], home), home)) == without_empty_folders(tree)
