"""What a command's words tell: whether it starts Python, and whether that is all it does."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from typing import Mapping, Sequence

_BASH = ["bash", "-eo", "pipefail", "-c"]
_PYTHON = r"(python|pypy)[\d.]*t?"
_INERT = r"""(?s)\\.|'[^']*'|"(?:[^"\\]|\\.)*"|(?<!\S)\#[^\n]*|2>&1"""
"""Quoted text, comments, and a redirection that changes nothing."""
_ONLY_SETS = ("export", "unset", "cd", "set")
_WITHOUT_HOOK = r"-[bBdiOPqRsuvx]*[IES]"
_SIGNS_OF_PYTHON = r"python|pypy|\.(py|sh|bash)\b"
_WORDS_LOOKED_UP = 50
_LONGEST_SCRIPT = 1 << 18


def may_load_hook(command: Sequence[str], env: Mapping[str, str], cwd: str) -> bool:
    """Whether it names Python, or a script, which may do anything."""
    words = _only_program(command, env, cwd)
    if _is_python(words):
        return not _flag_against_hook(words)
    text = " ".join(command)
    # Other paths may lead to storage that does not answer.
    names = re.findall(r"(?<![\w./$-])(?:\./)?\w[\w/-]*", text)[:_WORDS_LOOKED_UP]
    names = [name for name in names if "/" not in name or name.startswith("./")] + [command[0]]
    return bool(re.search(_SIGNS_OF_PYTHON, text)) or any(_interpreter(n, env, cwd) for n in names)


def names_pythonpath(command: Sequence[str], cwd: str) -> bool:
    """Whether it does so itself, or in a shell script that it names."""
    return _mentions(command, cwd, "sh|bash", rb"PYTHONPATH")


def needs_one_thread(command: Sequence[str], cwd: str) -> bool:
    """Whether it, or a Python script that it names, has a call that minds any further thread."""
    return _mentions(command, cwd, "py", rb"\b(unshare|setns|fork|forkpty)\(")


def _mentions(command: Sequence[str], cwd: str, suffixes: str, pattern: bytes) -> bool:
    text = " ".join(command)
    names = re.findall(rf"[\w./-]+\.(?:{suffixes})\b", text)
    scripts = (_start_of(os.path.join(cwd, name), _LONGEST_SCRIPT) for name in names)
    return any(re.search(pattern, each) for each in (os.fsencode(text), *scripts))


def objection_to(command: Sequence[str], env: Mapping[str, str], cwd: str) -> str | None:
    """Why a successor cannot run it, if it cannot."""
    words = _only_program(command, env, cwd)
    if not words:
        return "`run` is a script that does more than set variables and start Python"
    if not _is_python(words):
        return f"the command starts {words[0]}, which is not Python"
    flag = _flag_against_hook(words)
    return flag and f"Python loads no hook under {flag}"


def _only_program(command: Sequence[str], env: Mapping[str, str], cwd: str) -> list[str]:
    """The words of the one program that it runs, or those of that program's Python."""
    words = list(command)
    if words[: len(_BASH)] == _BASH and words[len(_BASH) :]:
        words = _last_command(words[len(_BASH)])
    while words[1:] and (words[0] in ("exec", "env") or re.match(r"\w+=", words[0])):
        del words[0]
    if words and not _is_python(words):
        interpreter = _interpreter(words[0], env, cwd)
        return interpreter if _is_python(interpreter) else words
    return words


def _is_python(words: list[str]) -> bool:
    return bool(words and re.fullmatch(_PYTHON, os.path.basename(words[0])))


def _flag_against_hook(words: list[str]) -> str | None:
    for before, word in zip(words, words[1:]):
        if re.match(_WITHOUT_HOOK, word):
            return word
        if word in ("-c", "-m") or not (word.startswith("-") or before in ("-X", "-W")):
            break
    return None


def _last_command(script: str) -> list[str]:
    """Its words; none if the script would do anything, or look at any file, before Python does."""
    if "`" in script or "$(" in script:
        return []
    bare = re.sub(_INERT, lambda found: "_" * (found[0][0] in "'\""), script)
    commands = [words for part in re.split(r"\n|;|&&", bare) if (words := part.split())]
    if not commands or any(re.search(r"[&|<>()*?\[]", word) for c in commands for word in c):
        return []
    for words in commands[:-1]:
        if words[0] not in _ONLY_SETS and not all(re.match(r"\w+=", word) for word in words):
            return []
    return commands[-1]


def _interpreter(program: str, env: Mapping[str, str], cwd: str) -> list[str]:
    """The words of a script's first line, such as those of `accelerate` or `./train.py`."""
    path = program if "/" in program else shutil.which(program, path=env.get("PATH"))
    line = os.fsdecode(_start_of(os.path.join(cwd, path or ""), 1024)).partition("\n")[0]
    words = line[2:].split() if line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        return words[2:] if words[1:2] == ["-S"] else words[1:]
    return words


def _start_of(path: str, size: int) -> bytes:
    if os.path.isfile(path):  # A pipe or a device might never answer.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(size)
    return b""
