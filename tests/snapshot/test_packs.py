import io
import os
import tarfile
import tracemalloc

import pytest

from trainctl.agent.files.packs import PackError, file_digest, unpack, write_pack


def member(name, kind=tarfile.REGTYPE, link="", mode=0o644):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.mode = kind, link, mode
    return info


def link(name, target):
    return member(name, tarfile.SYMTYPE, target)


@pytest.fixture
def unpack_members(tmp_path):
    def run(*members):
        pack = str(tmp_path / "pack")
        with tarfile.open(pack, "w:gz") as archive:
            for info in members:
                info.size = 3 if info.isreg() else 0
                archive.addfile(info, io.BytesIO(b"new"))
        unpack(pack, file_digest(pack), str(tmp_path / "code"))

    return run


@pytest.fixture
def outside(tmp_path):
    """A folder beside the destination, which must end the test as it began."""
    folder = tmp_path / "code-outside"
    folder.mkdir(mode=0o700)
    (folder / "kept").write_text("old")
    yield folder
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"kept": "old"}
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_pack_depends_on_content_and_not_on_times_or_order(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    first = write_pack(str(tmp_path), ["a", "b"], str(tmp_path / "first"))
    os.utime(tmp_path / "a", (5, 5))
    assert write_pack(str(tmp_path), ["b", "a"], str(tmp_path / "second")) == first
    assert file_digest(str(tmp_path / "second")) == first


def test_files_land_under_the_prefix_with_one_mtime(tmp_path):
    (tmp_path / "a").write_text("a")
    (tmp_path / "b").symlink_to("a")
    pack = str(tmp_path / "pack")
    unpack(pack, write_pack(str(tmp_path), ["a", "b"], pack, "x/y"), str(tmp_path / "code"), 1000)
    times = {file.name: file.lstat().st_mtime for file in (tmp_path / "code/x/y").iterdir()}
    assert times == {"a": 1000, "b": 1000}


def test_a_large_file_is_never_held_in_memory(tmp_path):
    size = 48 * 2**20
    with open(tmp_path / "large", "wb") as file:
        file.truncate(size)
    pack = str(tmp_path / "pack")
    tracemalloc.start()
    try:
        unpack(pack, write_pack(str(tmp_path), ["large"], pack), str(tmp_path / "code"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "code/large").stat().st_size == size
    assert peak < size / 4


def test_a_damaged_pack_unpacks_nothing(tmp_path):
    (tmp_path / "a").write_text("a")
    pack = tmp_path / "pack"
    digest = write_pack(str(tmp_path), ["a"], str(pack))
    pack.write_bytes(pack.read_bytes()[:30])
    with pytest.raises(PackError, match="damaged"):
        unpack(str(pack), digest, str(tmp_path / "code"))
    assert not (tmp_path / "code").exists()
    with pytest.raises(PackError, match="cannot unpack"):
        unpack(str(pack), file_digest(str(pack)), str(tmp_path / "code"))


@pytest.mark.parametrize("name", ["missing", "fifo"])
def test_what_cannot_be_packed_is_named(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(PackError, match=f"cannot pack .*/{name}"):
        write_pack(str(tmp_path), [name], str(tmp_path / "pack"))


@pytest.mark.parametrize(
    "members",
    [
        [member("../code-outside/kept")],
        [link("out", "../code-outside"), member("out/kept")],
        [link("out", "../code-outside"), member("out/deeper/file")],
        [member("in/a"), link("l", "in"), member("l/b"), link("l", ".."), member("l/c")],
        [link("o", "../code-outside"), link("a", "a"), link("b", "a/../o"), member("b/kept")],
        [member("hard", tarfile.LNKTYPE, "../code-outside/kept")],
        [member("device", tarfile.CHRTYPE)],
    ],
    ids=["parent", "link", "below link", "changed link", "loop", "hard link", "device"],
)
def test_nothing_is_written_outside_the_folder(unpack_members, outside, members):
    with pytest.raises(PackError, match="refusing"):
        unpack_members(*members)


def test_an_absolute_name_is_refused(unpack_members, outside):
    with pytest.raises(PackError, match="refusing"):
        unpack_members(member(str(outside / "kept")))


def test_links_of_an_earlier_pack_are_replaced_and_never_followed(
    unpack_members, outside, tmp_path
):
    unpack_members(link("file", str(outside / "kept")), link("folder", str(outside)))
    with pytest.raises(PackError, match="refusing"):
        unpack_members(member("folder/kept"))
    unpack_members(member("file"), member("folder", tarfile.DIRTYPE, mode=0o555))
    assert (tmp_path / "code/file").read_text() == "new"
    assert (tmp_path / "code/folder").lstat().st_mode == 0o40755


def test_a_link_within_the_folder_can_be_written_through(unpack_members, tmp_path):
    unpack_members(member("src/a"), link("csrc", "src"), member("csrc/built.so", mode=0o4755))
    assert (tmp_path / "code/src/built.so").stat().st_mode == 0o100755


def test_a_folder_is_never_deleted_to_make_room(unpack_members, tmp_path):
    unpack_members(member("results/a"))
    with pytest.raises(PackError):
        unpack_members(member("results"))
    assert (tmp_path / "code/results/a").exists()
