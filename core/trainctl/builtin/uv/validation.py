"""What the client can tell of a uv project, before the job waits in a queue."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from trainctl.builtin.uv import STEP, lock_folders
from trainctl.model.items import Problem
from trainctl.model.job import Code, Job
from trainctl.model.machine import LOCAL
from trainctl.model.plan import Context
from trainctl.snapshot.ignore import Included
from trainctl.snapshot.listing import Listing

# uv resolves only when the lock does not fit, and offline that may find no solution.
_STALE = r"needs to be updated|No solution found"
_CHECK_SECONDS = 20
_OFF = (None, "", "0", "false", "no", "off")


def problems(ctx: Context, project: str) -> Iterator[Problem]:
    job, code = ctx.job, ctx.job.code
    if code is None:
        yield Problem(
            "activate.uv names a folder of the code, and `code: none` sends none; send the "
            "project, or enter an environment that the image has with `activate: {venv: PATH}`"
        )
        return
    if "UV_PROJECT_ENVIRONMENT" in job.env:
        yield Problem("activate.uv chooses UV_PROJECT_ENVIRONMENT; take it out of `env`")
    uv = _find_uv()
    may_bring_uv = "PATH" in job.env or any(step.before == STEP for step in job.setup)
    if ctx.family == LOCAL and not uv and not may_bring_uv:
        yield Problem("activate.uv: uv is not on your PATH; install it, as with `pip install uv`")
    # What a repository or an overlay holds is known only on the node.
    if code.git or code.overlay or not os.path.isdir(str(code.path)):
        return
    root = Path(str(code.path))
    if trouble := _absent(code, root, project) or (uv and _stale(job, uv, root / project)):
        yield Problem(f"activate.uv: {trouble}")


def _find_uv() -> str | None:
    """As the step looks for it."""
    usual = (os.path.expanduser(f"~/{folder}/bin") for folder in (".local", ".cargo"))
    return shutil.which("uv", path=os.pathsep.join([*os.get_exec_path(), *usual]))


def _absent(code: Code, root: Path, project: str) -> str | None:
    """Why the nodes would lack the project's files, if they would."""
    manifest = posixpath.normpath(f"{project}/pyproject.toml")
    if not (root / manifest).is_file():
        return f"there is no {root / manifest}; name the project's folder, from the code's root"
    locks = (posixpath.normpath(f"{folder}/uv.lock") for folder in lock_folders(project))
    lock = next((path for path in locks if (root / path).is_file()), None)
    if lock is None:
        return (
            f"there is no uv.lock in {root / project}; run `uv lock` there. For a member of a "
            "workspace, `code` must hold the workspace's root"
        )
    for path in (manifest, lock):
        if not _is_sent(code, root, path):
            return (
                f"{path} is ignored, so the nodes would not get it; take it out of .gitignore or "
                f".trainctlignore, or send it with `code: {{include: [{path}]}}`"
            )
    return None


def _is_sent(code: Code, root: Path, path: str) -> bool:
    # Only the way to this file is listed, since the code may be large.
    others, folder = [], ""
    for part in path.split("/"):
        if (root / folder / part).is_symlink():
            return True
        others += [folder + name for name in os.listdir(root / folder) if name != part]
        folder += f"{part}/"
    return path in Listing(os.path.realpath(root), others, 1, Included(code.include)).entries


def _stale(job: Job, uv: str, project: Path) -> str | None:
    """Ask the client's uv, with no network. Where it cannot tell, the node asks again."""
    given = {name: text for name, text in job.env.items() if isinstance(text, str)}
    if given.get("UV_FROZEN", os.environ.get("UV_FROZEN")) not in _OFF:
        return None
    # The recipe's paths are the nodes', so only its choice of indexes applies here.
    indexes = {name: text for name, text in given.items() if re.match(r"UV_\w*INDEX", name)}
    command = [uv, "lock", "--check", "--offline", "--no-python-downloads", "--color=never"]
    try:
        done = subprocess.run(
            command,
            cwd=project,
            env={**os.environ, **indexes},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_CHECK_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    said = done.stderr.decode(errors="replace")
    # A package whose metadata is dynamic has to be built, which may need the network.
    if done.returncode and re.search(_STALE, said) and "Failed to" not in said:
        return (
            f"uv.lock does not fit {project / 'pyproject.toml'}; run `uv lock`, or set UV_FROZEN=1 "
            "in `env` to take the lock as it is"
        )
    return None
