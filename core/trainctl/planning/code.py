"""Snapshot the trees that a recipe names."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

import attrs

from trainctl.config.convert import local_path
from trainctl.config.nodes import Node
from trainctl.model.job import Job, Source
from trainctl.planning.secrets import sought_in_code
from trainctl.snapshot import Snapshot, Tree, redact_url, take_snapshot


def snapshot_code(
    job: Job, node: Node, home: Path, unsent: Sequence[str | None], *, offline: bool
) -> tuple[Snapshot | None, list[str]]:
    """The snapshot and warnings. `node` is the recipe's `code`; `unsent` paths are left out."""
    if job.code is None:
        return None, []
    trees = [_tree(job.code, node, "")]
    if not job.code.overlay and trees[0].path and not (trees[0].path / job.code.cwd).is_dir():
        problem = f"there is no folder {job.code.cwd} in {trees[0].path}"
        raise node.entries()["cwd"].error("code.cwd", problem)
    if job.code.overlay:
        listed = node.entries()["overlay"]
        nodes = listed.value if isinstance(listed.value, list) else [listed]
        trees += [
            _tree(tree, at, tree.to) for tree, at in zip(job.code.overlay, nodes, strict=True)
        ]
    unfetched = [tree for tree in trees if offline and tree.git]
    private = _private_files(trees)
    snapshot = take_snapshot(
        [tree for tree in trees if tree not in unfetched],
        home,
        exclude=[posixpath.join(job.code.cwd, path) for path in job.persist],
        exclude_folders=[*(Path(path) for path in unsent if path), *private],
        include=job.code.include,
        secrets=sought_in_code(job),
    )
    if unfetched:  # The commit would be another tree's, or say too little.
        snapshot = attrs.evolve(snapshot, commit=None, dirty=None)
    notes = [f"{redact_url(str(tree.git))} is fetched only by `run`" for tree in unfetched]
    if private:
        notes.append(
            "the code is all of your home folder, less its hidden files, which hold credentials; "
            "run from a project's folder, or send no code with `--set code=none`"
        )
    return snapshot, [*snapshot.warnings, *notes]


def _private_files(trees: Sequence[Tree]) -> list[Path]:
    """`.ssh` and its like, which `trainctl run -- COMMAND` in the home folder would send."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    if not any(tree.path and home.is_relative_to(tree.path.resolve()) for tree in trees):
        return []
    return [path for path in home.glob(".*") if not path.is_symlink()]


def _tree(source: Source, node: Node, to: str) -> Tree:
    if source.git is None:
        if not os.path.isdir(str(source.path)):
            at = node.entries()["path"] if isinstance(node.value, dict) else node
            if "://" in str(at.value):
                raise at.error("code", "a repository is written as `{git: URL}`")
            raise at.error("code", f"there is no folder {source.path}")
        return Tree(path=Path(str(source.path)), to=to)
    is_remote = re.match(r"[^/]+:", source.git)  # As git tells a URL or HOST:PATH from a path.
    git = source.git if is_remote else local_path(node.entries()["git"])
    return Tree(git=git, ref=source.ref, to=to)
