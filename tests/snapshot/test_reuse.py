"""Which packs are built again, and which are taken from the store."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from snapshot.trees import commit, contents, empty, write
from trainctl.agent.files.packs import file_digest
from trainctl.snapshot import Tree, packing, store, store_bytes, take_snapshot

pytestmark = pytest.mark.usefixtures("own_git_settings")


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
