"""Advice for a failure that mentions a file or a module which the snapshot left out.

Only the submitter's machine has that file, so this is worked out there, when the result is kept.
"""

from __future__ import annotations

import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from trainctl.model.status import Failure
from trainctl.snapshot.ignore import Included
from trainctl.snapshot.left_out import rule_against

_COPY_OF_THE_CODE = r".*/\d+-\d+/code/"
_MISSING = r"(?i)no such file|not ?found|not exist|can.?no?t (open|find|stat|access)|missing"
_MOST_TRIED = 20


def with_advice(failure: Failure, recipe: Mapping[str, Any]) -> Failure:
    """`recipe` is the one in the run's description."""
    code = recipe.get("code") or {}
    trees = [
        (tree["path"], tree.get("to", "."))
        for tree in (code, *code.get("overlay", ()))
        if tree.get("path")
    ]
    included = Included(code.get("include", ()))
    persisted = tuple(_in_code(code.get("cwd", "."), path) + "/" for path in recipe["persist"])
    tried = (
        (path, root, files)
        for path in dict.fromkeys(_mentioned(failure.evidence, code))
        if not (path + "/").startswith((*persisted, "/", "../", "./"))
        for root, to in trees
        if (files := _files(root, posixpath.relpath(path, to)))
    )
    for path, root, files in itertools.islice(tried, _MOST_TRIED):
        is_literal = os.path.lexists(os.path.join(root, path)) or "*" not in path
        rules = (None if included.matches(file) else rule_against(root, file) for file in files)
        if (rule := next(rules)) and all(rules):
            pattern = re.sub(r"[\\\[*?]", r"\\\g<0>", path) if is_literal else path
            advice = (
                f"{path} is on this machine, but was not sent, because of the rule {rule}. "
                f"To send it, add `/{pattern}` to `code.include`."
            )
            return attrs.evolve(failure, advice=f"{advice} {failure.advice}".strip())
    return failure


def _mentioned(evidence: str, code: Mapping[str, Any]) -> Iterator[str]:
    """Paths in the snapshot that the text may mean, the last line's first."""
    cwd = code.get("cwd", ".")
    scripts = re.findall(rf'File "{_COPY_OF_THE_CODE}(.*?)[^/"]*"', evidence)
    searched = [cwd, *code.get("pythonpath", ()), *scripts]
    for line in reversed(evidence.splitlines()):
        modules = re.findall(r"No module named '?([\w.]+)", line)
        modules += re.findall(r"([\w.]+) cannot be imported", line)  # as `verify_imports` has it
        imports = re.findall(r"cannot import name '(\w+)' from [^']*'([\w.]+)'", line)
        for module in (*modules, *(f"{package}.{name}" for name, package in imports)):
            stem = module.replace(".", "/")
            endings = (".py", "", ".*so")
            yield from (_in_code(folder, stem + end) for folder in searched for end in endings)
        words = [word.rstrip(".") for word in re.findall(r"[^\s'\"`:;,=()\[\]<>]+", line)]
        if not re.search(_MISSING, line):  # Any other word may be a folder's name by chance.
            words = [word for word in words if re.search(r"[./]", word)]
        quoted = re.findall(r"['\"`]([^'\"`]+)['\"`]", line)
        if line.startswith(" "):  # a traceback's source, which names much that is not at fault
            quoted = [text for text in quoted if re.search(r"[./]", text)]
        for word in (*quoted, *words):
            inside = re.sub(f"^{_COPY_OF_THE_CODE}", "", word)
            yield _in_code(cwd if inside == word else ".", inside)
            yield _in_code(".", re.sub(r"^(\.\./)+", "", inside))  # from wherever it has gone


def _in_code(folder: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(folder, path))


def _files(root: str, path: str) -> list[str]:
    """A few of the files that a path, a folder or a glob stands for in a tree."""
    if path.startswith("..") or "\0" in path:
        return []
    found = [path] if os.path.lexists(os.path.join(root, path)) else glob.iglob(path, root_dir=root)
    files = (file for each in found for file in _below(root, each))
    return list(itertools.islice(files, _MOST_TRIED))


def _below(root: str, path: str) -> Iterator[str]:
    whole = os.path.join(root, path)
    if os.path.islink(whole) or not os.path.isdir(whole):
        yield path
        return
    for folder, subfolders, names in os.walk(whole):
        subfolders[:] = [name for name in subfolders if name not in ("__pycache__", ".git")]
        yield from (os.path.relpath(os.path.join(folder, name), root) for name in names)
