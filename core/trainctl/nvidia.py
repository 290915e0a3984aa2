"""The `nvidia` plugin: what every machine with NVIDIA GPUs shares."""

from __future__ import annotations

import os

from trainctl import Devices, GpuVendor, Rule, Step, hookimpl
from trainctl.gpus.finding import listed_ids, output_of
from trainctl.gpus.nccl import nccl_rules

_USAGE = "timestamp,index,utilization.gpu,memory.used,power.draw,temperature.gpu,clocks.sm"
_FOR_DOCKER = """if [[ $1 ]]; then echo "--gpus=\\"device=$1\\""; else echo --gpus=all; fi"""
_FOR_ENROOT = """\
# These win over the image's. `display` would need a device that most servers lack.
export NVIDIA_VISIBLE_DEVICES=all
export NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility,video,graphics}"""

# Nothing here imports torch, which takes seconds, and nothing waits on a wedged driver.
_VERSIONS = r"""
set +e +o pipefail
{
  echo "driver: $(head -n 1 "${TRAINCTL_DEVICE_ROOT:-}/proc/driver/nvidia/version")"
  timeout -s KILL 10 nvidia-smi --query-gpu=index,name,driver_version --format=csv,noheader |
    sed 's/^/gpu: /'
  [ -z "${CUDA_VERSION:-}" ] || echo "cuda: $CUDA_VERSION"
  [ -z "${NCCL_VERSION:-}" ] || echo "nccl: $NCCL_VERSION"
  IFS=:
  for folder in ${LD_LIBRARY_PATH:-} /usr/local/cuda/lib64 /usr/lib/*-linux-gnu /usr/lib64; do
    for file in "$folder"/lib{cudart,nccl}.so.*.*; do
      [ ! -e "$file" ] || echo "library: $file"
    done
  done
  python3 - <<'PYTHON'
import os, re, sys
for folder in filter(os.path.isdir, sys.path):
    for name in sorted(os.listdir(folder)):
        if re.match(r"(torch-|nvidia_(nccl|cuda_runtime|cudnn)[-_]).*\.dist-info$", name):
            print("package:", name[: -len(".dist-info")])
PYTHON
} 2>/dev/null >"$TRAINCTL_ARTIFACTS_DIR/nvidia-versions.txt"
true
""".lstrip()

_XID = r"\bXid \(PCI[^)]*\): "
_FATAL_XIDS = "48|54|64|79|95|109|110|119|120|136|140|143|151|155|156|158|168"
_BAD_NODE = "Keep the job off that node, and tell whoever runs the cluster."

_RULES = (
    Rule(
        name="nvidia.out_of_memory",
        pattern=r"CUDA out of memory|CUDA error: out of memory|cudaErrorMemoryAllocation"
        r"|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED|Cuda failure (2 )?'out of memory'"
        r"|Failed to CUDA calloc \d|RESOURCE_EXHAUSTED: Out of memory",
        kind="oom",
        advice="The GPU ran out of memory. Lower the micro-batch size or the sequence length, "
        "recompute activations, or shard over more GPUs.",
    ),
    Rule(
        name="nvidia.hardware",
        pattern=rf"{_XID}({_FATAL_XIDS})\b|uncorrectable (ECC|NVLink) error|fallen off the bus"
        r"|GPU is lost",
        host_fault=True,
        advice=f"A GPU or its link reported a fault; `dmesg` there has the Xid. {_BAD_NODE}",
    ),
    Rule(
        name="nvidia.xid",
        pattern=r"NVRM: Xid|\bXid \(PCI|Invalid access of peer GPU memory over nvlink",
        advice="A GPU reported an error that a program can cause, such as a bad address. If it "
        f"recurs on one node, suspect that. {_BAD_NODE}",
    ),
    Rule(
        name="nvidia.busy",
        pattern=r"CUDA-capable device\(s\) is/are busy or unavailable|cudaErrorDevicesUnavailable",
        advice="Another process holds the GPU in exclusive mode, or it needs a reset.",
    ),
    Rule(
        name="nvidia.driver",
        pattern=r"CUDA driver version is insufficient|NVIDIA driver on your system is too old"
        r"|Driver/library version mismatch|unsupported display driver / cuda driver combination"
        r"|no kernel image is available for execution|forward compatibility was attempted",
        advice="The image's CUDA does not suit the node's driver or GPU. The run's artifacts "
        "have the versions, in nvidia-versions.txt.",
    ),
    Rule(
        name="nvidia.nvlink_service",
        pattern=r"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY"
        r"|MNNVL \(cliqueSize \d+\) is available but not",
        kind="network",
        advice="NVLink is not ready: the node's Fabric Manager is not running, or the job lacks "
        "an IMEX channel. Tell whoever runs the cluster.",
    ),
    *nccl_rules("nvidia"),
)


def nvidia_gpus(count: int) -> Devices:
    """That many NVIDIA GPUs, as a machine's `accelerators`."""
    own = ' ${CUDA_VISIBLE_DEVICES:+--id="$CUDA_VISIBLE_DEVICES"}'
    return Devices(
        kind="gpu",
        count=count,
        files="/dev/nvidia[0-9]*",
        resource="nvidia.com/gpu",
        memory_query="nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits" + own,
        process_query="nvidia-smi --query-compute-apps=pid --format=csv,noheader" + own,
        vendor="nvidia",
    )


def _visible_gpus() -> list[str]:
    if (given := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return listed_ids(given)
    return output_of("nvidia-smi", "--query-gpu=index", "--format=csv,noheader").split()


@hookimpl
def trainctl_gpu_vendors() -> list[GpuVendor]:
    vendor = GpuVendor(
        name="nvidia",
        gpus=nvidia_gpus,
        find=_visible_gpus,
        visible_variable="CUDA_VISIBLE_DEVICES",
        monitor="nvidia-smi",
        usage_query=f"nvidia-smi --query-gpu={_USAGE} --format=csv,noheader,nounits",
        apptainer_args=("--nv",),
        docker_args_query=_FOR_DOCKER,
        enroot_setup=_FOR_ENROOT,
    )
    return [vendor]


@hookimpl
def trainctl_compile() -> list[Step]:
    # In this phase it sees the environment that `activate` and `setup` made.
    return [Step(name="nvidia.versions", run=_VERSIONS)]


@hookimpl
def trainctl_diagnose() -> tuple[Rule, ...]:
    return _RULES
