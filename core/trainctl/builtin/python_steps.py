"""Core's steps for Python programs: enter an environment, and check what is imported."""

from __future__ import annotations

import posixpath
import re
import shlex

from trainctl.builtin import uv
from trainctl.hookspecs import hookimpl
from trainctl.model.items import Step
from trainctl.model.plan import Context

_VENV = """\
if [ ! -f "$venv/bin/activate" ]; then
  echo "activate: $venv is not a virtual environment on this node" >&2
  exit 1
fi
source "$venv/bin/activate"
"""

_CONDA = """\
for conda in "${CONDA_EXE:-}" conda /opt/conda/bin/conda \\
    "${HOME:-}"/{miniforge3,miniconda3,anaconda3}/bin/conda "${MAMBA_EXE:-}" micromamba ""; do
  if command -v "$conda" >/dev/null; then break; fi
done
case "$conda" in
  "")
    echo "activate: conda is not on this node's PATH; set CONDA_EXE in env" >&2
    exit 1 ;;
  *mamba) script=$("$conda" shell activate --shell bash "$environment") ;;
  *) script=$("$conda" shell.posix activate "$environment") ;;
esac
# Packages' own activation scripts are not written for `set -e`.
set +e
eval "$script"
set -e
"""

_VERIFY = """\
import importlib.util, os, sys

first, *names = sys.argv[1:]
sys.path = [path for path in [first and os.path.abspath(first), *sys.path] if path]
code = os.path.realpath(os.environ["TRAINCTL_CODE_DIR"]) + os.sep
wrong = []
for name in names:
    try:
        spec = importlib.util.find_spec(name)
    except ImportError:
        spec = None
    found = spec and (spec.origin or next(iter(spec.submodule_search_locations), None))
    if not found:
        wrong.append(name + " cannot be imported")
    elif not (os.path.isabs(found) and os.path.realpath(found).startswith(code)):
        wrong.append(name + " comes from " + found + ", not from the synced code")
if wrong:
    sys.exit("verify_imports: " + "; ".join(wrong) + ". Add its folder to code.pythonpath.")
"""


@hookimpl
def trainctl_install_dependencies(ctx: Context) -> list[Step]:
    activate = ctx.job.activate
    if activate is None:
        return []
    if activate.uv:
        return [uv.step(ctx, activate.uv)]
    if activate.venv:
        script = f"venv={_path_word(activate.venv)}\n{_VENV}"
    else:
        script = f"environment={_path_word(activate.conda or '')}\n{_CONDA}"
    return [Step(name="core.activate", run=script, parallel=True)]


def verify_imports(ctx: Context) -> list[Step]:
    names = ctx.job.code.verify_imports if ctx.job.code else ()
    if not names:
        return []
    python, first = _interpreter(ctx)
    script = shlex.join([python, "-c", _VERIFY, first, *names])
    return [Step(name="core.verify_imports", run=script)]


def _path_word(path: str) -> str:
    return '"$HOME"/' + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def _interpreter(ctx: Context) -> tuple[str, str]:
    """The workers' Python, and the folder that it searches first: their script's, if known."""
    run = ctx.job.run
    words = run.split() if isinstance(run, str) else [w for w in run if isinstance(w, str)]
    if isinstance(run, str) or (words and words[0].endswith("sh")):
        words = [word.strip("'\"") for word in " ".join(words).split() if "$" not in word]
    python = next((w for w in words if re.fullmatch(r"(.*/)?python[\d.]*", w)), None)
    for word in words[words.index(python) :] if python else words:
        if word.endswith(".py"):
            return python or "python3", posixpath.dirname(word) or "."
        if word == "-m" or (word == "-c" and python):
            return python or "python3", "."
    return python or "python3", ""
