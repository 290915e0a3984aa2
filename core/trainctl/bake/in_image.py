"""Runs a step while the image is built, and leaves the script that later stands for it.

bake.py build STEP    run steps/STEP.sh, then write baked/<sha256 of the step>
bake.py use STEP      in a job: fail if the step is stale, else copy what it made into the code
"""

from __future__ import annotations

import base64
import glob
import hashlib
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from typing import Any, Iterable

HERE = os.path.dirname(os.path.abspath(__file__))
CODE = os.path.join(HERE, "code")
_EXPORTS = os.path.join(HERE, "exports.sh")
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD", "SHELLOPTS", "BASHOPTS")
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "PYTHONPATH", "CPATH", "PKG_CONFIG_PATH")
# The step may exit early or set a trap of its own, so `exit` and its last line both report.
_HARNESS = """\
source "$1"
env -0 >"$2"
_after=$3 _step=$4
set --
exit() { local code=${1-$?}; /usr/bin/env -0 >"$_after"; builtin exit "$code"; }
source "$_step"
exit
"""


def matches(root: str, patterns: Iterable[str]) -> list[str]:
    """The files and links that the patterns cover, relative to `root`."""
    found = []
    for pattern in patterns:
        literal = os.path.join(root, pattern)
        globbed = glob.glob(os.path.join(glob.escape(root), pattern), recursive=True)
        for path in [literal] if os.path.lexists(literal) else globbed:
            found.append(path)
            for folder, subfolders, names in () if os.path.islink(path) else os.walk(path):
                subfolders[:] = [name for name in subfolders if name != "__pycache__"]
                found += [os.path.join(folder, name) for name in (*subfolders, *names)]
    leaves = (path for path in found if os.path.islink(path) or os.path.isfile(path))
    return sorted({os.path.relpath(path, root) for path in leaves})


def fingerprint(root: str, patterns: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for name in matches(root, patterns):
        path = os.path.join(root, name)
        digest.update(os.fsencode(name) + b"\0")
        if os.path.isfile(path):
            with open(path, "rb") as file:
                digest.update(hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


def build(name: str, step: dict[str, Any]) -> None:
    stem, cwd = os.path.join(HERE, "steps", name), os.path.join(CODE, step["cwd"])
    os.makedirs(cwd, exist_ok=True)
    if step["inputs"]:
        with open(stem + ".b64") as file:
            packed = io.BytesIO(base64.b64decode(file.read()))
        with tarfile.open(fileobj=packed) as archive:
            archive.extraction_filter = lambda member, _: member
            # An earlier step's edit of a file stands.
            new = [m for m in archive if not os.path.lexists(os.path.join(CODE, m.name))]
            archive.extractall(CODE, new)
    secrets = {}
    for secret in step["secrets"]:
        path = os.path.join(HERE, "secrets", secret)
        if os.path.isfile(path):
            with open(path) as file:
                secrets[secret] = file.read().rstrip("\n")
    env = {**os.environ, **step["env"], **secrets, "TRAINCTL_CODE_DIR": CODE}
    files = _file_times()
    before, after = _run(stem + ".sh", env, cwd)
    with open(stem + ".made", "w") as file:
        json.dump([path for path, time in _file_times().items() if files.get(path) != time], file)

    changed = [key for key in sorted({*before, *after}) if before.get(key) != after.get(key)]
    changed = [key for key in changed if key.isidentifier() and key not in _OF_THE_SHELL]
    for key in changed:
        if any(value and value in after.get(key, "") for value in secrets.values()):
            sys.exit(f"step {name} exports a secret in {key}, which must not be kept in an image")
    exports = "".join(_export(key, before.get(key), after.get(key)) for key in changed)
    with open(_EXPORTS, "a", errors="surrogateescape") as file:
        file.write(exports)
    if step["marker"]:
        use = shlex.join(["python3", "-I", "-S", os.path.abspath(__file__), "use", name])
        os.makedirs(os.path.join(HERE, "baked"), exist_ok=True)
        marker = os.path.join(HERE, "baked", step["marker"])
        with open(marker, "w", errors="surrogateescape") as file:
            file.write(f"{use} || exit 1\n{exports}")


def _file_times() -> dict[str, tuple[int, int]]:
    entries = {path: os.lstat(os.path.join(CODE, path)) for path in matches(CODE, ["."])}
    return {path: (entry.st_mtime_ns, entry.st_size) for path, entry in entries.items()}


def _run(script: str, env: dict[str, str], cwd: str) -> list[dict[str, str]]:
    """Run a step after the exports of the earlier ones. Gives the variables before and after."""
    open(_EXPORTS, "a").close()
    with tempfile.NamedTemporaryFile() as before, tempfile.NamedTemporaryFile() as after:
        files = (_EXPORTS, before.name, after.name, script)
        command = ["bash", "-eo", "pipefail", "-c", _HARNESS, script, *files]
        code = subprocess.call(command, env=env, cwd=cwd, stdin=subprocess.DEVNULL)
        if code:
            sys.exit(code if code > 0 else 128 - code)
        first = before.read()
        dumps = (os.fsdecode(dump).split("\0") for dump in (first, after.read() or first))
        return [dict(item.partition("=")[::2] for item in dump if item) for dump in dumps]


def _export(name: str, old: str | None, new: str | None) -> str:
    """A line that makes the same change to the job's variables, whose paths may be longer."""
    if new is None:
        return f"unset {name}\n"
    if old and f":{old}:" in f":{new}:":
        head, _, tail = f":{new}:".partition(f":{old}:")
    elif not old and name in _SEARCH_PATHS:
        head, tail = new, ""
    else:
        return f"export {name}={shlex.quote(new)}\n"
    head, tail = head.strip(":"), tail.strip(":")
    rest = f'"${{{name}:+:${name}}}"' if head else f'"${{{name}:+${name}:}}"'
    words = (head and shlex.quote(head), rest, tail and shlex.quote(":" * bool(head) + tail))
    return f"export {name}={''.join(words)}\n"


def use(name: str, step: dict[str, Any]) -> None:
    root = os.environ["TRAINCTL_CODE_DIR"]
    stale = [key for key in step["reads"] if os.environ.get(key) != step["env"][key]]
    if fingerprint(root, step["inputs"]) != step["fingerprint"]:
        stale.append(" or ".join(step["inputs"]))
    if stale:
        sys.exit(f"step {name} is in the image, but {' and '.join(stale)} changed since then")
    with open(os.path.join(HERE, "steps", name + ".made")) as file:
        made = [path for path in json.load(file) if os.path.lexists(os.path.join(CODE, path))]
    for path in made:
        target = os.path.join(root, path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if os.path.lexists(target):
            os.unlink(target)
        shutil.copy(os.path.join(CODE, path), target, follow_symlinks=False)


if __name__ == "__main__":
    with open(os.path.join(HERE, "steps", sys.argv[2] + ".json")) as described:
        {"build": build, "use": use}[sys.argv[1]](sys.argv[2], json.load(described))
