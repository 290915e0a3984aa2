import os
import threading
import tracemalloc
from pathlib import Path

import pytest

import trainctl
from trainctl.actions import copying
from trainctl.local.scheduler import LocalScheduler

MB = 1 << 20


@pytest.fixture
def run(sandbox):
    run = trainctl.submit(trainctl.plan(trainctl.Recipe({"run": "true", "code": "none"})))
    run.wait()
    (Path(run.info.output_dir) / "ckpt").mkdir()
    return run


@pytest.fixture
def ckpt(run):
    return Path(run.info.output_dir) / "ckpt"


def tree(root):
    return {
        str(path.relative_to(root)): os.readlink(path)
        if path.is_symlink()
        else path.is_file() and (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in root.rglob("*")
    }


def test_any_name_and_link_arrives_as_it_is(sandbox, run, ckpt):
    for name in ("-rf", "a\nb", "$(x) *", os.fsdecode(b"\xff"), "x" * 255, "\x1b[2J", ".hidden"):
        (ckpt / name).write_bytes(os.fsencode(name))
    (ckpt / "empty").mkdir()
    (ckpt / "tool").touch(0o755)
    (ckpt / "out").symlink_to(sandbox.home)
    (ckpt / "loop").symlink_to("loop")
    (ckpt.parent / "latest").symlink_to("ckpt")
    sandbox.cli("cp", ":latest", "copy", code=0)
    assert tree(sandbox.project / "copy") == tree(ckpt)
    listed = sandbox.cli("cp", "--list", run.id, code=0).stdout
    assert "ckpt/\\x1b[2J" in listed and "latest -> ckpt" in listed
    assert "has no nope" in sandbox.cli("cp", ":nope", ".", code=2).stderr
    assert "not in the output folder" in sandbox.cli("cp", ":../..", ".", code=2).stderr


def test_a_link_in_the_destination_is_never_followed(sandbox, run, ckpt):
    (sandbox.home / "own").write_text("mine")
    (ckpt / "folder").symlink_to(sandbox.home)
    (ckpt / "file").symlink_to(sandbox.home / "own")
    copy = run.copy("ckpt", ".")
    for name in ("folder", "file"):
        (ckpt / name).unlink()
    (ckpt / "folder").mkdir()
    for name in ("folder/own", "file"):
        (ckpt / name).write_text("theirs")
    with pytest.raises(trainctl.TrainctlError, match="a link has that name"):
        run.copy("ckpt", ".")
    assert tree(sandbox.home) == {"own": (b"mine", 0)}
    assert (copy / "file").read_text() == "theirs"


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "link/x", "a/../../x", ".."])
def test_a_listing_that_lies_writes_nothing_outside(sandbox, run, ckpt, monkeypatch, name):
    (ckpt / "link").symlink_to(sandbox.home)
    listing = copying.Source.listing
    lie = copying.OutputFile(name, "link", 1, 1, 0o644, "anything")
    monkeypatch.setattr(copying.Source, "listing", lambda self: [*listing(self), lie])
    with pytest.raises(trainctl.TrainctlError, match="outside the destination"):
        run.copy("ckpt", "copy")
    assert (os.listdir(sandbox.project), os.listdir(sandbox.home)) == (["copy"], [])


def test_a_broken_connection_costs_no_byte_twice_and_little_memory(run, ckpt, monkeypatch):
    data = os.urandom(40 * MB)
    (ckpt / "model").write_bytes(data)
    start, passed = LocalScheduler.python_at_output, []

    def breaking(self, ref, folder, program, streams):
        theirs, ours = os.pipe()

        def relay():
            with open(theirs, "rb", buffering=0) as source:
                count = 0
                while count < 15 * MB and (chunk := source.read(MB)):
                    with open(streams[1], "wb", closefd=False) as sink:
                        count += sink.write(chunk)
                passed.append(count)

        thread = threading.Thread(target=relay)
        thread.start()
        code = start(self, ref, folder, program, (streams[0], ours, streams[2]))
        os.close(ours)
        thread.join()
        return code

    def progress(what, done, total):
        assert done == total or not Path("copy/model").exists()

    monkeypatch.setattr(LocalScheduler, "python_at_output", breaking)
    tracemalloc.start()
    try:
        copy = run.copy("ckpt", "copy", progress=progress)
        assert tracemalloc.get_traced_memory()[1] < 10 * MB
    finally:
        tracemalloc.stop()
    assert tree(copy) == {"model": (data, 0)}
    assert len(passed) == 3 and sum(passed) < 43 * MB


def test_the_same_command_goes_on_after_ctrl_c_unless_the_file_has_changed(run, ckpt):
    (ckpt / "a").write_bytes(bytes(3 * MB))
    (ckpt / "b").write_bytes(os.urandom(6 * MB))
    seen = []

    def interrupt(what, done, total):
        if done > 5 * MB:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.copy("ckpt", "copy", progress=interrupt)
    assert not Path("copy/b").exists()
    run.copy("ckpt", "copy", progress=lambda what, done, total: seen.append((done, total)))
    assert (seen[0], tree(Path("copy"))) == ((4 * MB, 6 * MB), tree(ckpt))

    def rewrite(what, done, total):
        if not seen:
            (ckpt / "b").write_bytes(os.urandom(6 * MB))
        seen.append(done)

    seen.clear()
    assert run.copy("ckpt/b", "b", progress=rewrite).read_bytes() == (ckpt / "b").read_bytes()
