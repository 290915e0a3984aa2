"""The `amd` plugin: what every machine with AMD GPUs shares."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator

from trainctl import Context, Devices, GpuVendor, Problem, Rule, Step, hookimpl
from trainctl.gpus.finding import listed_ids, output_of
from trainctl.gpus.nccl import nccl_rules

_VISIBLE = "ROCR_VISIBLE_DEVICES"
_SECOND_FILTERS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
"""These count among the GPUs that the first leaves, so 2,3 in both leaves none. HIP's wins."""

# Slurm gives every vendor's variable the same numbers, unless gres.conf names the vendor.
_ONE_FILTER = f"""\
if [ -n "${{{_VISIBLE}+set}}" ]; then
  unset {" ".join(_SECOND_FILTERS)} GPU_DEVICE_ORDINAL
fi
"""

# Render nodes prove little, since any graphics chip has one. WSL has /dev/dxg in place of both.
_KFD = """\
dev=${TRAINCTL_DEVICE_ROOT:-}/dev
if [ -e "$dev/dxg" ] || { [ -r "$dev/kfd" ] && [ -w "$dev/kfd" ]; }; then exit 0; fi
if [ -e "$dev/kfd" ]; then
  fault="this user may not open /dev/kfd. Join its group, $(stat -c %g "$dev/kfd"), or in a pod \\
add that to securityContext.supplementalGroups."
else
  fault="there is no /dev/kfd. Check the node's amdgpu driver, and that the job is given its GPUs."
fi
echo "amd.kfd: $fault To run anyway, add amd.kfd to \\`skip\\`." >&2
exit 1
"""

# Nothing here imports torch, which takes seconds, and nothing waits on a wedged driver.
_VERSIONS = r"""
set +e +o pipefail
{
  echo "driver: $(cat "${TRAINCTL_DEVICE_ROOT:-}/sys/module/amdgpu/version")"
  echo "rocm: $(cat "${ROCM_PATH:-/opt/rocm}/.info/version")"
  timeout -s KILL 10 amd-smi version
  for file in "${ROCM_PATH:-/opt/rocm}"/lib/lib{amdhip64,rccl}.so.*.*; do
    [ ! -e "$file" ] || echo "library: $file"
  done
  python3 -c 'from importlib.metadata import version; print("package: torch-" + version("torch"))'
} 2>/dev/null >"$TRAINCTL_ARTIFACTS_DIR/amd-versions.txt"
true
""".lstrip()

# amd-smi lists every GPU whatever the variables say, may print a warning first, and has renamed
# columns between releases. So each argument is a column's names, and `time` is now.
_COLUMNS = f"""\
import csv, itertools, os, sys, time
own = os.environ.get("{_VISIBLE}", "").split(",")
for row in csv.DictReader(itertools.dropwhile(lambda line: line[:4] != "gpu,", sys.stdin)):
    row["time"] = time.strftime("%Y/%m/%d %H:%M:%S")
    if row["gpu"] in own or not all(map(str.isdigit, own)):
        found = (filter(None, map(row.get, names.split("|"))) for names in sys.argv[1:])
        print(", ".join(next(values, "N/A") for values in found))
"""

_FOR_DOCKER = f"""\
printf '%s\\n' --device=/dev/kfd --device=/dev/dri --security-opt=seccomp=unconfined
if [[ $1 ]]; then echo "--env={_VISIBLE}=$1"; fi"""

_RULES = (
    Rule(
        name="amd.out_of_memory",
        pattern=r"(HIP|CUDA) out of memory|HIP (error:|failure:?) '?out of memory"
        r"|hipErrorOutOfMemory|HIPBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of memory",
        kind="oom",
        advice="The GPU ran out of memory. Lower the micro-batch size or the sequence length, "
        "recompute activations, or shard over more GPUs.",
    ),
    Rule(
        name="amd.hardware",
        host_fault=True,
        pattern=r"HW Exception by GPU node|hipErrorECCNotCorrectable|uncorrectable ECC error"
        r"|Memory access fault by GPU node.*ECC",
        advice="A GPU hung or reported a fault; `dmesg` there has amdgpu's report. If it happens "
        "on that node alone, keep the job off it, and tell whoever runs the cluster.",
    ),
    Rule(
        name="amd.memory_fault",
        pattern=r"Memory access fault by GPU node",
        advice="A kernel used memory that is not its own. Run with AMD_SERIALIZE_KERNEL=3 to "
        "find which.",
    ),
    Rule(
        name="amd.no_gpus",
        pattern=r"No (HIP|CUDA) GPUs are available|no ROCm-capable device is detected"
        r"|hipErrorNoDevice|HIP_VISIBLE_DEVICES contains more devices than",
        advice=f"ROCm found no GPU. {' and '.join(_SECOND_FILTERS)} count among those that "
        f"{_VISIBLE} leaves, so do not set them in `env` or in a step.",
    ),
    Rule(
        name="amd.build",
        pattern=r"hipErrorNoBinaryForGpu|HIP error: (invalid device function|no kernel image)"
        r"|Found no NVIDIA driver|Torch not compiled with CUDA enabled",
        advice="The program was not built for this GPU. Use a ROCm build for its architecture. "
        "The run's artifacts have the versions, in amd-versions.txt.",
    ),
    *nccl_rules("amd"),
)


def amd_gpus(count: int) -> Devices:
    """That many AMD GPUs, as a machine's `accelerators`."""
    return Devices(
        kind="gpu",
        count=count,
        files="/dev/dri/renderD*",
        resource="amd.com/gpu",
        memory_query=_query("metric --mem-usage", "used_vram"),
        process_query=_query("process", "pid"),
        vendor="amd",
    )


def _query(arguments: str, *columns: str) -> str:
    """A script that prints some of amd-smi's columns, for the job's own GPUs."""
    return f"amd-smi {arguments} --csv | python3 -I -S -c {shlex.join([_COLUMNS, *columns])}"


def _visible_gpus() -> list[str]:
    first = os.environ.get(_VISIBLE)
    second = next((os.environ[name] for name in _SECOND_FILTERS if name in os.environ), None)
    if first is None:
        ids = re.findall(r"(?m)^(\d+),", output_of("amd-smi", "list", "--csv"))
    else:
        ids = listed_ids(first)
    if second is None or second == first:  # The same in both is Slurm's doing, as under salloc.
        return ids
    if first is None:
        return listed_ids(second)
    by_position = {str(position): name for position, name in enumerate(ids)}
    return [by_position[name] for name in listed_ids(second) if name in by_position]


@hookimpl
def trainctl_gpu_vendors() -> list[GpuVendor]:
    vendor = GpuVendor(
        name="amd",
        gpus=amd_gpus,
        find=_visible_gpus,
        visible_variable=_VISIBLE,
        monitor="amd-smi",
        usage_query=_query(
            "monitor --gfx --vram-usage --power-usage --temperature",
            *("time", "gpu", "gfx", "vram_used", "power_usage", "hotspot_temperature"),
            "gfx_clock|gfx_clk",
        ),
        apptainer_args=("--rocm",),
        docker_args_query=_FOR_DOCKER,
    )
    return [vendor]


@hookimpl
def trainctl_validate(ctx: Context) -> Iterator[Problem]:
    if ctx.job.profile:
        yield Problem("`profile` uses nsys, which cannot trace AMD GPUs", "warning")
    for name in _SECOND_FILTERS:
        if ctx.job.env.get(name) is not None:
            yield Problem(
                f"`env` sets {name}, which counts from 0 among the GPUs that {_VISIBLE} leaves "
                "and may hide them all; use the option gpus_per_node to take fewer",
                "warning",
            )


@hookimpl
def trainctl_setup_network() -> list[Step]:
    return [Step(name="amd.visible_devices", run=_ONE_FILTER), Step(name="amd.kfd", run=_KFD)]


@hookimpl
def trainctl_compile() -> list[Step]:
    # In this phase it sees the environment that `activate` and `setup` made.
    return [Step(name="amd.versions", run=_VERSIONS)]


@hookimpl
def trainctl_diagnose() -> tuple[Rule, ...]:
    return _RULES
