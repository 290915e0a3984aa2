"""Core's hooks for the recipe key `monitor`: TensorBoard, and a record of GPU use."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from trainctl.hookspecs import hookimpl
from trainctl.model.items import Problem, Step
from trainctl.model.plan import Context

_TENSORBOARD = """\
if ! command -v tensorboard >/dev/null; then
  echo "monitor: tensorboard is not installed; add it to the image or to \\`setup\\`" >&2
  exit 1
fi
node=${TRAINCTL_ARTIFACTS_DIR##*/node}
if [ "$node" = 0 ]; then node=; else node=" --node $node"; fi
echo "to open TensorBoard, run \\`trainctl forward $TRAINCTL_RUN_ID $port$node\\`"
exec tensorboard --logdir="$TRAINCTL_OUTPUT_DIR/$folder" --host=localhost --port="$port"
"""

# The file is opened once: a bucket would upload all of it again at every close.
_GPUS = """\
if ! command -v "$program" >/dev/null; then
  echo "monitor: there is no $program, so GPU use is not recorded" >&2
  exit 1
fi
exec >>"$TRAINCTL_ARTIFACTS_DIR/gpus-attempt$TRAINCTL_ATTEMPT.csv"
echo timestamp,index,utilization.gpu,memory.used,power.draw,temperature.gpu,clocks.sm
while true; do
  (eval "$query") || true
  sleep "$seconds"
done
"""


@hookimpl
def trainctl_validate(ctx: Context) -> Iterator[Problem]:
    folder = ctx.job.monitor.tensorboard
    if folder and (folder.startswith("/") or ".." in folder.split("/")):
        yield Problem(f"monitor.tensorboard: {folder!r} must be a folder inside the output folder")
    if ctx.job.monitor.gpus and not ctx.machine.gpu_vendor:
        yield Problem(f"monitor.gpus records nothing, as {ctx.machine.name} has no GPUs", "warning")


@hookimpl
def trainctl_services(ctx: Context) -> Iterator[Step]:
    monitor = ctx.job.monitor
    if monitor.tensorboard:
        values = f"folder={shlex.quote(monitor.tensorboard)} port={monitor.tensorboard_port}\n"
        yield Step(name="core.tensorboard", run=values + _TENSORBOARD, scope="once")
    if monitor.gpus and (vendor := ctx.machine.gpu_vendor):
        program, query = shlex.quote(vendor.monitor), shlex.quote(vendor.usage_query)
        values = f"seconds={monitor.gpus:g} program={program} query={query}\n"
        yield Step(name="core.gpus", run=values + _GPUS)
