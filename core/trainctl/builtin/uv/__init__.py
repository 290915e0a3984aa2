"""`activate: {uv: DIR}`: the step that enters a uv project's locked environment.

Each node gets a virtual environment of its own, whose files are links into a copy that all runs
share. So what a run installs, its own project included, never reaches another run.
"""

from __future__ import annotations

import posixpath
from pathlib import Path, PurePosixPath

from trainctl.model.items import Step
from trainctl.model.machine import LOCAL
from trainctl.model.plan import Context, cache_folder
from trainctl.templating import render_template

STEP = "core.activate"
LINK = ".trainctl-uv-"
"""With the environment's key, the name of the link to it in the code's root."""


def project_of(ctx: Context) -> str | None:
    """The project's folder, unless the recipe has none, or leaves out or replaces the step."""
    job = ctx.job
    if not (job.activate and job.activate.uv) or STEP in job.skip:
        return None
    is_replaced = any(step.replaces == STEP for step in job.setup)
    return None if is_replaced else posixpath.normpath(job.activate.uv)


def lock_folders(project: str) -> list[str]:
    """Where uv.lock may be, nearest first: a workspace keeps its members' lock at its root."""
    path = PurePosixPath(project)
    return [str(folder) for folder in (path, *path.parents)]


def step(ctx: Context, project: str) -> Step:
    image = ctx.job.image if ctx.family != LOCAL else None
    script = _script(project, store=cache_folder(ctx, "uv") or "", image=image or "")
    # As an output, the link is removed with the copy of the code.
    return Step(name=STEP, run=script, parallel=True, outputs=(f"{LINK}*",))


def baking_script(project: str) -> str:
    """What takes the step's place while an image is built."""
    return _script(project, baking=True)


def _script(project: str, *, store: str = "", image: str = "", baking: bool = False) -> str:
    return render_template(
        __name__,
        "activate.sh.j2",
        project=posixpath.normpath(project),
        lock_folders=lock_folders(project),
        store=store,
        image=image,
        baking=baking,
        link=LINK,
        program=Path(__file__).with_name("on_node.py").read_text(encoding="utf-8"),
    )
