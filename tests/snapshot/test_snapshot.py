import base64
import functools
import http.server
import os
import shutil
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trainctl.agent.files.packs import file_digest, unpack
from trainctl.errors import UsageError
from trainctl.snapshot import Tree, limits, packing, redact_url, store, store_bytes, take_snapshot


@pytest.fixture(autouse=True)
def own_git_settings(tmp_path, monkeypatch):
    config = tmp_path / "gitconfig"
    config.write_text(
        "[user]\nname = test\nemail = test@example.com\n[init]\ndefaultBranch = main\n"
        f'[protocol "file"]\nallow = always\n[credential]\nhelper = store --file {tmp_path}/saved\n'
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("GIT_ASKPASS", "SSH_ASKPASS", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def code(tmp_path):
    return tmp_path / "my 'códe'"


def git(folder, *arguments):
    return subprocess.check_output(["git", *map(str, arguments)], cwd=folder, text=True).strip()


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def commit(folder, files):
    git(write(folder, files), "init", "-q")
    git(folder, "add", "-f", "--", *files)
    git(folder, "commit", "-qm", "change")
    return git(folder, "rev-parse", "HEAD")


def empty(*names):
    return dict.fromkeys(names, "")


def restore(snapshot, home):
    folder = Path(tempfile.mkdtemp(dir=home.parent))
    for blob in reversed(snapshot.packs):
        unpack(str(blob.path), blob.digest, str(folder))
    return folder


def contents(snapshot, home):
    folder = restore(snapshot, home)
    return {
        str(path.relative_to(folder)): (
            f"-> {os.readlink(path)}" if path.is_symlink() else path.read_text()
        )
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def shipped(folder, home, **options):
    return contents(take_snapshot([Tree(folder)], home, **options), home)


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


@pytest.fixture
def large_code(code):
    return write(code, {f"{n % 7}/{n}": f"{n:8}" * 512 for n in range(400)} | {"big": "x" * 2**21})


@pytest.fixture
def packed(monkeypatch):
    """The paths that have been read into a pack."""
    paths, write_pack = [], packing.write_pack

    def recording(root, group, *arguments):
        paths.extend(group)
        return write_pack(root, group, *arguments)

    monkeypatch.setattr(packing, "write_pack", recording)
    return paths


def test_only_the_pack_of_a_changed_file_is_built_again(large_code, home, packed):
    time.sleep(2.1)  # Fresher files are not trusted.
    first = take_snapshot([Tree(large_code)], home)
    for blob in first.packs:
        os.utime(blob.path, (1, 1))
    packed.clear()
    assert take_snapshot([Tree(large_code)], home) == first
    assert packed == []
    assert all(blob.path.stat().st_mtime > 1 for blob in first.packs)

    first.packs[0].path.unlink()
    first.packs[1].path.write_bytes(b"")
    assert take_snapshot([Tree(large_code)], home) == first
    assert all(file_digest(str(blob.path)) == blob.digest for blob in first.packs)

    edited = large_code / "3/3"
    before = edited.stat()
    edited.write_text("y" * before.st_size)
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    packed.clear()
    second = take_snapshot([Tree(large_code)], home)
    assert len(set(second.packs) - set(first.packs)) == 1
    assert len(packed) < 200
    assert second.id != first.id
    assert contents(second, home)["3/3"] == "y" * before.st_size


@pytest.fixture
def settled(monkeypatch):
    """Files count as old enough to be trusted."""
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 10**10)


@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_a_pack_that_lost_its_content_is_built_again(large_code, home, settled, keeps_its_time):
    first = take_snapshot([Tree(large_code)], home)
    for blob in first.packs[:2]:  # One as it was built, and one as it was reused.
        before = blob.path.stat()
        blob.path.write_bytes(bytes(blob.size))
        while keeps_its_time:
            os.utime(blob.path, ns=(before.st_atime_ns, before.st_mtime_ns))
            if blob.path.stat().st_ctime_ns != before.st_ctime_ns:
                break
        assert take_snapshot([Tree(large_code)], home) == first
        assert file_digest(str(blob.path)) == blob.digest


def test_packs_are_read_again_only_after_a_reboot(large_code, home, settled, packed, monkeypatch):
    first, read = take_snapshot([Tree(large_code)], home), []
    packed.clear()
    monkeypatch.setattr(store, "file_digest", lambda path: read.append(path) or file_digest(path))
    for _ in range(2):
        assert take_snapshot([Tree(large_code)], home) == first
    assert read == []
    monkeypatch.setattr(store, "_boot_id", lambda: "another")
    for _ in range(2):
        assert take_snapshot([Tree(large_code)], home) == first
    assert (len(read), packed) == (len(first.packs), [])


def test_a_new_file_leaves_the_other_packs_alone(large_code, home):
    first = take_snapshot([Tree(large_code)], home)
    second = take_snapshot([Tree(write(large_code, empty("0/new")))], home)
    assert len(first.packs) > 5
    assert len(set(first.packs) - set(second.packs)) == 1


def test_a_fresh_file_is_read_every_time(code, home, packed, monkeypatch):
    written = (write(code, empty("a")) / "a").stat().st_ctime_ns
    monkeypatch.setattr(time, "time_ns", lambda: written + 10**9)
    assert take_snapshot([Tree(code)], home) == take_snapshot([Tree(code)], home)
    assert packed == ["a", "a"]


def test_submitters_share_one_private_store(large_code, home, tmp_path):
    commit(tmp_path / "library", empty("a"))
    trees = [Tree(large_code), Tree(git=str(tmp_path / "library"), to="library")]
    with ThreadPoolExecutor(4) as pool:
        (snapshot,) = set(pool.map(lambda _: take_snapshot(trees, home), range(4)))
    blobs = [*snapshot.packs, store_bytes(b"agent", home)]
    assert set((home / "blobs").iterdir()) == {blob.path for blob in blobs}
    assert all(file_digest(str(blob.path)) == blob.path.name == blob.digest for blob in blobs)
    private = [home / "blobs", home / "cache", *(blob.path for blob in blobs)]
    assert not any(path.stat().st_mode & 0o077 for path in private)


@pytest.mark.parametrize("ref", ["old", "v1", "refs/tags/v1", "{commit}", "{commit:.8}"])
def test_a_git_source_is_pinned_to_its_ref(code, home, ref):
    pinned = commit(code, {"a": "old"})
    git(code, "branch", "old")
    git(code, "tag", "-am", "release", "v1")
    commit(code, {"a": "new"})
    tree = Tree(git=code.as_uri(), ref=ref.format(commit=pinned))
    snapshot = take_snapshot([tree], home)
    assert contents(snapshot, home) == {"a": "old"}
    assert snapshot.commits == (f"{code.as_uri()}@{pinned}",)
    assert take_snapshot([tree], home) == snapshot


def test_a_git_source_follows_its_head(code, home):
    for text in ("first", "second"):
        commit(code, {"a": text})
        write(code, {"a": "uncommitted"})
        assert contents(take_snapshot([Tree(git=str(code))], home), home) == {"a": text}


@pytest.mark.parametrize("ref", ["mian", "abcdef12", "a" * 40])
def test_an_unknown_ref_is_named(code, home, ref):
    commit(code, empty("a"))
    with pytest.raises(UsageError, match=f"'{ref}'.*no such branch, tag or commit"):
        take_snapshot([Tree(git=str(code), ref=ref)], home)


@pytest.fixture
def private_server(tmp_path):
    """The address of a repository with a submodule, behind the login `reader:s3cr=t`."""
    served = tmp_path / "served"
    commit(served / "library", {"a": "library"})
    commit(served / "main", empty("main"))
    git(served / "main", "submodule", "-q", "add", "../library", "sub")
    git(served / "main", "commit", "-qm", "add the library")
    for name in ("library", "main"):
        git(served / name, "update-server-info")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            login = base64.b64encode(b"reader:s3cr=t").decode()
            if self.headers["Authorization"] == f"Basic {login}":
                self.path = self.path.replace("/main/", "/main/.git/", 1)
                self.path = self.path.replace("/library/", "/library/.git/", 1)
                super().do_GET()
            else:
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="git"')
                self.end_headers()

    handler = functools.partial(Handler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/main"
        server.shutdown()


def test_credentials_reach_the_server_and_nothing_else(private_server, home, tmp_path):
    tree = Tree(git=f"http://reader:s3cr=t@{private_server}")
    snapshot = take_snapshot([tree], home)
    assert contents(snapshot, home)["sub/a"] == "library"
    assert "s3cr" not in repr((tree, snapshot))
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"s3cr" in p.read_bytes()]


@pytest.mark.parametrize("login", ["", "wr0ng@", "reader:wr0ng@"])
def test_a_refused_login_fails_without_a_prompt_or_a_leak(private_server, home, login):
    with pytest.raises(UsageError, match="cannot fetch") as caught:
        take_snapshot([Tree(git=f"http://{login}{private_server}")], home)
    assert "wr0ng" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://token@git.example/a.git", "https://git.example/a.git"),
        ("https://me:p@ss@git.example:8443/a@b", "https://git.example:8443/a@b"),
        ("https://me:p/ss@git.example/a", "https://git.example/a"),
        ("https://git.example:8443/a@b?token=x", "https://git.example:8443/a@b"),
        ("ssh://git:password@git.example/a", "ssh://git@git.example/a"),
        ("git@git.example:a.git", "git@git.example:a.git"),
        ("file:///a@b", "file:///a@b"),
    ],
)
def test_redaction_removes_credentials_alone(url, expected):
    assert redact_url(url) == expected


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
