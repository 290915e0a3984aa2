"""Doing what a page of the manual says, as its reader would."""

import re
import shlex
import shutil
import subprocess

from kit.pages import blocks
from kit.places import EXAMPLES

# Getting and installing trainctl itself is tried by .ci/run.
INSTALLS_TRAINCTL = re.compile(
    r"\A\s*make\b|^git clone\b|pip install\b.* ['\"]?(git\+|trainctl[\[ \n'\"]|\.[\[ \n'\"])",
    re.MULTILINE,
)


def script_of(page):
    """All that a reader would do, in one shell, so that `cd` and variables carry over."""
    parts, runs = [], False
    for block in blocks(page):
        parts.append(f"echo '--- {page.name}:{block.line}'")
        text = shlex.quote(block.text)
        if block.title:
            path = shlex.quote(block.title)
            parts.append(f'mkdir -p "$(dirname {path})"; printf %s {text} >{path}')
        elif block.language == "python":
            parts.append(f"python3 -c {text}")
            runs = True
        elif block.language == "sh" and not INSTALLS_TRAINCTL.search(block.text):
            parts.append(block.text)
            runs = True
    return "\n".join(parts) if runs else None


def follow(page, sandbox):
    script = script_of(page)
    if "examples/" in script:
        shutil.copytree(EXAMPLES, sandbox.project / "examples")
    site = sandbox.root / "site"
    env = {
        **sandbox.env,
        # `pip install` works offline, and leaves the tests' own environment alone.
        "PIP_TARGET": str(site),
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one the other way round.
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PYTHONPATH": str(site),
    }
    env.pop("PYTEST_XDIST_WORKER", None)
    return subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=sandbox.project,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
