"""Code that is fetched from a repository, and its credentials."""

import base64
import functools
import http.server
import threading

import pytest

from snapshot.trees import commit, contents, empty, git, write
from trainctl.errors import UsageError
from trainctl.snapshot import Tree, redact_url, take_snapshot

pytestmark = pytest.mark.usefixtures("own_git_settings")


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
