"""Which ignore rule keeps a file of the working tree out of a snapshot."""

from __future__ import annotations

import os
from collections.abc import Iterator

from trainctl.snapshot.git import GitError, in_repository, run_git
from trainctl.snapshot.ignore import IgnoreRules


def rule_against(root: str, path: str) -> str | None:
    """As in "`*.bin` in .gitignore". `path` is a file's, relative to `root`."""
    if rule := _by_files(root, path, ".trainctlignore"):
        return rule
    folder, name = os.path.split(os.path.join(root, path))
    if not in_repository(folder):
        return _by_files(root, path, ".gitignore")
    try:
        top = run_git(["rev-parse", "--show-toplevel"], folder).removesuffix("\n")
        said = run_git(
            ["-c", "core.quotePath=false", "check-ignore", "-v", "--", f"./{name}"], folder
        )
    except GitError:  # also its way of saying that nothing ignores it
        return None
    source, _, pattern = said.rpartition("\t")[0].split(":", 2)
    if pattern.startswith("!"):
        return None
    source = os.path.join(top, source)
    return f"`{pattern}` in {source.removeprefix(os.path.join(root, ''))}"


def _by_files(root: str, path: str, name: str) -> str | None:
    rules = IgnoreRules()
    for folder, child in _descent(path):
        rules = rules.extended(folder, os.path.join(root, folder, name))
        if found := rules.rule_for(child):
            return f"`{found[1]}` in {found[0]}{name}"
    return None


def _descent(path: str) -> Iterator[tuple[str, str]]:
    """Each folder on the way to a path, with the next step. Folders end in a slash."""
    folder = ""
    for name in path.split("/")[:-1]:
        yield folder, f"{folder}{name}/"
        folder += f"{name}/"
    yield folder, path
