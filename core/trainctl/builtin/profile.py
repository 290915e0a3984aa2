"""Core's hooks for the recipe key `profile`: nsys around some workers."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path

from trainctl.hookspecs import hookimpl
from trainctl.model.fields import Duration
from trainctl.model.items import Problem, Step, Wrapper
from trainctl.model.plan import Context

_UNDER_NSYS = Path(__file__).parent.parent / "agent" / "standalone" / "under_nsys.py"

# A trace of a whole run would be enormous, so the program chooses the steps.
_CAPTURE = (
    "--trace=nvtx,cuda",
    "--sample=none",
    "--capture-range=cudaProfilerApi",
    "--capture-range-end=stop",
)

_KEEPS_SECRETS = """\
command -v nsys >/dev/null || exit 0
[[ $(nsys profile --help 2>&1) != *--discard-environment* ]] || exit 0
for name in "${names[@]}"; do
  if [ -n "${!name:-}" ]; then
    echo "check.profile: this nsys has no --discard-environment, so it would copy the secret" \\
      "$name into its report. Use a newer nsys, or profile without the secret." \\
      "To run anyway, add check.profile to \\`skip\\`." >&2
    exit 1
  fi
done
"""


@hookimpl
def trainctl_validate(ctx: Context) -> Iterator[Problem]:
    profile = ctx.job.profile
    if profile and ctx.role == ctx.job.main_role:
        count = ctx.world_size
        if not profile.ranks:
            yield Problem("profile.ranks is empty; name a rank, or set `profile` to null")
        elif max(profile.ranks) >= count:
            yield Problem(
                f"profile.ranks has {max(profile.ranks)}, but the ranks are 0 to {count - 1}"
            )


@hookimpl
def trainctl_compile(ctx: Context) -> list[Step]:
    if not (ctx.job.profile and ctx.job.secrets) or "core.profile" in ctx.job.skip:
        return []
    names = shlex.join(secret.name for secret in ctx.job.secrets)
    run = f"names=({names})\n{_KEEPS_SECRETS}"
    return [Step(name="check.profile", run=run, timeout=Duration(600))]


@hookimpl
def trainctl_launch(ctx: Context) -> list[Wrapper]:
    profile = ctx.job.profile
    if profile is None or ctx.role != ctx.job.main_role:
        return []
    program = _UNDER_NSYS.read_text(encoding="utf-8")
    args = _CAPTURE if profile.args is None else profile.args
    command = shlex.join(["python3", "-I", "-S", "-c", program, str(len(args)), *args])
    run = f'exec {command} "$@"\n'
    return [Wrapper(name="core.profile", run=run, ranks=profile.ranks, needs="nsys")]
