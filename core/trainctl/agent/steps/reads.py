"""What a step may read, as far as its text tells. In doubt, it is too much and never too little."""

from __future__ import annotations

import contextlib
import os
import re
from typing import AbstractSet, Iterator, NamedTuple

_PATH = re.compile(r"(?P<editable>(?:-e|--editable) +['\"]?)?(?P<word>[\w./-]+)")
_COMMAND = r"(?:^|[;&|({`]|\b(?:if|then|else|do|sudo|time|env|exec)\s)\s*(?:\w+=\S*\s+)*"
_SOURCING = re.compile(_COMMAND + r"\. ", re.MULTILINE)
_RUNS_CODE = re.compile(
    _COMMAND + r"(?:\S*/)?(?:python[\d.]*(?! +-m +(?:pip|venv)\b)|\S+\.py|(?:uv|poetry|npm) run"
    r"|make|cmake|ninja|meson|bazel|cargo|go|nvcc|gcc|g\+\+|cc)(?:[\s;&|)]|$)",
    re.MULTILINE,
)
_SYNCS = re.compile(r"\b(?:uv|poetry|pdm|pixi|npm) +(?:sync|install|ci)\b")
_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")
_LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "pixi.toml", "pixi.lock", "package-lock.json")
_NAMES_OTHERS = (".sh", ".bash", ".txt", ".in", ".py", "Makefile")
_LONGEST = 1 << 16


class Reads(NamedTuple):
    """Files of the code, and words that may name variables."""

    files: set[str]
    words: set[str]
    runs_code: bool
    """It starts a program or a build, which may read any file and any variable."""


def reads_of(script: str, root: str, cwd: str, code: AbstractSet[str]) -> Reads:
    """The scripts and lists of requirements that it names are read in the same way."""
    files: set[str] = set()
    words: set[str] = set()
    texts, runs_code, opened = [(script, cwd)], False, set()
    for text, folder in texts:
        words.update(re.findall(r"\w+", text))
        runs_code |= bool(_RUNS_CODE.search(text))
        if _SYNCS.search(text):
            files |= _among(code, cwd, (*_PACKAGING, *_LOCKS))
        for path, is_editable in _paths(text, {cwd, folder}):
            if is_editable:
                files |= _among(code, path, _PACKAGING)
            elif path in code:
                files.add(path)
                if path.endswith(_NAMES_OTHERS) and path not in opened:
                    opened.add(path)
                    texts.append((_start_of(os.path.join(root, path)), os.path.dirname(path)))
            elif os.path.isdir(os.path.join(root, path)):
                files.update(each for each in code if path == "." or each.startswith(path + "/"))
    return Reads(set(code) if runs_code else files, words, runs_code)


def _paths(text: str, folders: set[str]) -> Iterator[tuple[str, bool]]:
    for editable, word in set(_PATH.findall(_SOURCING.sub(" ", text))):
        for folder in folders:
            yield os.path.normpath(os.path.join(folder, word)), bool(editable)


def _among(code: AbstractSet[str], folder: str, names: tuple[str, ...]) -> AbstractSet[str]:
    return code & {os.path.normpath(os.path.join(folder, name)) for name in names}


def _start_of(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read(_LONGEST)
    return ""
