"""Making trees of files, and reading back what a snapshot holds."""

import os
import subprocess
import tempfile
from pathlib import Path

from trainctl.agent.files.packs import unpack
from trainctl.snapshot import Tree, take_snapshot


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
