"""A Dockerfile that holds a plan's `bake` steps.

It carries the files that they read, taken from the job's snapshot. So it needs no build context,
and the image sees exactly what a node would, from git sources and overlays too.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from trainctl.agent.files.packs import unpack, write_pack
from trainctl.bake import in_image
from trainctl.bake.writing import STAGING, write_file
from trainctl.builtin import uv
from trainctl.errors import UsageError
from trainctl.home import state_home
from trainctl.model.items import Step
from trainctl.model.plan import PHASES, Plan
from trainctl.snapshot import Tree, take_snapshot
from trainctl.templating import render_template

ROOT = "/opt/trainctl"
MAX_INPUT_BYTES = 2 << 20
_ACTIVATE = "core.activate"
_UV_FILES = ("uv.lock", "pyproject.toml", "uv.toml", ".python-version")
_OF_A_NODE = re.compile(r"\$\{?(TRAINCTL_(?!CODE_DIR)\w+)")


class _Layer(NamedTuple):
    """One baked step, as the Dockerfile's template takes it."""

    name: str
    remark: str
    run: str
    description: str
    archive: str


def baked_steps(plan: Plan) -> list[Step]:
    """The `bake` steps in order, after `activate` if they install into its environment.

    A uv project's `activate` is one of them: it puts the locked packages into the image.
    """
    steps = [step for phase in PHASES for step in plan.steps.get(phase, ())]
    if project := uv.project_of(plan):
        steps = [
            attrs.evolve(step, run=uv.baking_script(project), bake=True)
            if step.name == _ACTIVATE
            else step
            for step in steps
        ]
    wanted = [step for step in steps if step.bake or step.name == _ACTIVATE]
    return wanted[:-1] if wanted and not wanted[-1].bake else wanted


def dockerfile(plan: Plan, user: str | None = None) -> str:
    """`user` is the image's own, where that is not root."""
    image, steps = _base_image(plan), baked_steps(plan)
    if user and not re.fullmatch(r"[\w.-]+(:[\w.-]+)?", user):
        raise UsageError(f"--user: {user!r} must be NAME or UID, with or without :GROUP")
    _refuse_unbakeable(steps)
    with tempfile.TemporaryDirectory(prefix="trainctl-bake-") as scratch:
        code = os.path.join(scratch, "code")
        project = uv.project_of(plan)
        if project or any(_reads_code(plan, step) for step in steps):
            _unpack_code(plan, code, fetch=bool(project) or any(step.inputs for step in steps))
        layers = [_layer(plan, step, code) for step in steps]
    return render_template(
        __name__,
        "Dockerfile.j2",
        image=image,
        user=user,
        root=ROOT,
        runner=Path(in_image.__file__).read_text(encoding="utf-8"),
        steps=layers,
        secrets=[secret.name for secret in plan.job.secrets],
        staging=STAGING,
        write=write_file,
    )


def _base_image(plan: Plan) -> str:
    if not plan.job.image:
        raise UsageError("there is no image to build on; set `image`, or pass --image")
    # Slurm's container runtimes spell a registry's image in ways of their own.
    image = plan.job.image.removeprefix("docker://").replace("#", "/")
    if not re.fullmatch(r"\w[\w.:/@-]*", image) or image.endswith((".sif", ".sqsh")):
        raise UsageError(
            f"a Dockerfile cannot start from {plan.job.image!r}; "
            "pass --image with the name of an image in a registry"
        )
    return image


def _refuse_unbakeable(steps: Sequence[Step]) -> None:
    seen: dict[str, Step] = {}
    for step in steps:
        if found := _OF_A_NODE.search(step.run):
            raise UsageError(
                f"{step.origin}: step {step.name} uses ${found[1]}, which only a running job "
                "has; take `bake` off it, or split it in two"
            )
        if (other := seen.setdefault(step.run, step)) is not step:
            raise UsageError(
                f"steps {other.name} and {step.name} have the same script, so an image cannot "
                "tell them apart; remove one, or add a comment to it"
            )


def _reads_code(plan: Plan, step: Step) -> bool:
    """A plugin's step must declare its inputs. The recipe's may just name files."""
    return bool(step.inputs) or step.origin not in plan.plugins


def _unpack_code(plan: Plan, folder: str, *, fetch: bool) -> None:
    snapshot, code = plan.code, plan.job.code
    if code and plan.offline and fetch and any(tree.git for tree in (code, *code.overlay)):
        trees = [
            Tree(git=tree.git, ref=tree.ref, to=to)
            if tree.git
            else Tree(path=Path(str(tree.path)), to=to)
            for tree, to in ((code, ""), *((tree, tree.to) for tree in code.overlay))
        ]
        persisted = [posixpath.join(code.cwd, path) for path in plan.job.persist]
        snapshot = take_snapshot(trees, state_home(), exclude=persisted)
    for pack in snapshot.packs if snapshot else ():
        unpack(str(pack.path), pack.digest, folder)


def _layer(plan: Plan, step: Step, code: str) -> _Layer:
    cwd = plan.job.code.cwd if plan.job.code else "."
    for pattern in step.inputs:
        if not in_image.matches(code, [pattern]):
            raise UsageError(
                f"{step.origin}: step {step.name}: its input {pattern!r} matches no file of the "
                "code; `inputs` are relative to the code's root, and ignored files are left out"
            )
    if project := step.name == _ACTIVATE and uv.project_of(plan):
        inputs = _uv_files(project, code)
    else:
        named = _named_files(step.run, code, cwd) if _reads_code(plan, step) else []
        inputs = list(dict.fromkeys([*step.inputs, *named]))
    env = {variable.name: variable.value for variable in plan.user_env if variable.mode == "set"}
    script = step.run.encode(errors="surrogateescape")
    description = {
        # A job never skips uv's step, which finds the baked packages by itself.
        "marker": hashlib.sha256(script).hexdigest() if step.bake and not project else None,
        "cwd": cwd,
        "inputs": inputs,
        "fingerprint": in_image.fingerprint(code, inputs),
        "env": env,
        "reads": sorted(env.keys() & set(re.findall(r"\$\{?(\w+)", step.run))),
        "secrets": [secret.name for secret in plan.job.secrets],
    }
    remark = f", with {json.dumps(inputs)}" if inputs else ""
    archive = _archive(step, code, inputs) if inputs else ""
    return _Layer(step.name, remark, step.run, json.dumps(description, indent=1), archive)


def _named_files(script: str, code: str, cwd: str) -> list[str]:
    """The code's files that are words of the script, such as the one after `pip install -r`."""
    words = re.findall(r"[\w./+-]+", script.replace("$TRAINCTL_CODE_DIR/", ""))
    paths = (posixpath.normpath(posixpath.join(cwd, word)) for word in words)
    inside = (path for path in paths if not path.startswith(("/", "..")))
    return [path for path in inside if os.path.isfile(os.path.join(code, path))]


def _uv_files(project: str, code: str) -> list[str]:
    """What uv reads to install a project's locked packages, less the project's own."""
    paths = (f"{folder}/{name}" for folder in uv.lock_folders(project) for name in _UV_FILES)
    return [posixpath.normpath(p) for p in paths if os.path.isfile(os.path.join(code, p))]


def _archive(step: Step, code: str, inputs: Sequence[str]) -> str:
    pack = Path(code).with_name("inputs.tgz")
    write_pack(code, in_image.matches(code, inputs), str(pack))
    if (size := pack.stat().st_size) > MAX_INPUT_BYTES:
        raise UsageError(
            f"{step.origin}: step {step.name}: its inputs are {size / 2**20:.1f} MiB when packed, "
            f"and a Dockerfile holds {MAX_INPUT_BYTES >> 20}; list only the files that it reads"
        )
    return base64.b64encode(pack.read_bytes()).decode()
