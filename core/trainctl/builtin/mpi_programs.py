"""Noticing an MPI program under another launcher, where each worker is a world of one."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from trainctl.model.items import Problem, Step
from trainctl.model.plan import Context

NAME = "check.mpi"

_COST = "so each worker would be rank 0 of 1; set `launcher: mpi`"
# Only at the top level: many trainers can use MPI, and import it where they are told to.
_IMPORTS_MPI = rb"(?m)^(import|from) +mpi4py\b"
_MAY_BE_COMPILED = r"/|mpi|_perf$|^osu_"
_LINKS_MPI = """\
[ "$TRAINCTL_NODE_RANK" = 0 ] && path=$(command -v "$program") || exit 0
read -r -n 4 magic 2>/dev/null <"$path" && [ "${magic:1}" = ELF ] || exit 0
grep -qaE 'libmpi(ch)?[.]so' <(head -c 1000000 "$path") || exit 0
echo "$program is linked with MPI, $cost" >>"$TRAINCTL_WARNINGS"
"""


def problems(ctx: Context) -> Iterator[Problem]:
    if ctx.job.launcher == "mpi" and "mpi4py" not in _all_words(ctx):
        if script := _script_with_mpi(ctx, _all_words(ctx)):
            message = f"if a rank of {script} raises an exception, the others wait for ever"
            yield Problem(f"{message}; start it with `python3 -m mpi4py {script}`", "warning")
    elif "mpi4py" in _words(ctx):
        yield Problem(f"`run` starts mpi4py, {_COST}", "warning")
    elif script := _script_with_mpi(ctx, _words(ctx)):
        yield Problem(f"{script} imports mpi4py, {_COST}", "warning")


def _script_with_mpi(ctx: Context, words: list[str]) -> str | None:
    code, script = ctx.job.code, next((word for word in words if word.endswith(".py")), None)
    if script and code and code.path:
        with contextlib.suppress(OSError, ValueError):
            path = Path(code.path, code.cwd, script)
            if path.is_file() and re.search(_IMPORTS_MPI, path.read_bytes()):
                return script
    return None


def steps(ctx: Context) -> list[Step]:
    """A compiled program is in the image, or is yet to be built, so only a node can look."""
    program = next((word for word in _words(ctx) if "=" not in word and word != "exec"), "")
    is_script = re.search(r"python[\d.]*$|sh$|\.py$|\$|mpirun$|mpiexec$", program)
    if is_script or not re.search(_MAY_BE_COMPILED, program):
        return []
    values = f"program={shlex.quote(program)} cost={shlex.quote(_COST)}\n"
    return [Step(name=NAME, run=values + _LINKS_MPI)]


def _words(ctx: Context) -> list[str]:
    """Those of `run`, where it is started several times and not by MPI."""
    count = ctx.world_size if ctx.has_ranks else ctx.role_nodes
    return [] if ctx.job.launcher in ("mpi", "ray") or count == 1 else _all_words(ctx)


def _all_words(ctx: Context) -> list[str]:
    run = ctx.job.run
    return run.split() if isinstance(run, str) else [word for word in run if isinstance(word, str)]
