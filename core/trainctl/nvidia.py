"""The `nvidia` plugin: what every machine with NVIDIA GPUs shares."""

from __future__ import annotations

from trainctl import Rule, Step, hookimpl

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
        pattern=r"NVRM: Xid|\bXid \(PCI|uncorrectable (ECC|NVLink) error|fallen off the bus"
        r"|GPU is lost|Invalid access of peer GPU memory over nvlink",
        advice=f"A GPU or its link reported a fault; `dmesg` there has the Xid. {_BAD_NODE}",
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
    Rule(
        name="nvidia.too_many_workers",
        pattern=r"invalid device ordinal|Duplicate GPU detected",
        advice="Each worker needs a GPU of its own. Lower `procs_per_node`, and choose the "
        "device by LOCAL_RANK.",
    ),
    Rule(
        name="nvidia.nccl_shm",
        pattern=r"Error while (creating|attaching to) shared memory segment"
        r"|failed to extend /dev/shm/nccl",
        advice="NCCL found too little room in /dev/shm. Give the container more.",
    ),
    Rule(
        name="nvidia.nccl_locked_memory",
        pattern=r"ibv_(reg_mr\w*|create_cq|create_qp) failed",
        kind="network",
        advice="NCCL could not set up RDMA. Check that `ulimit -l` is unlimited in the job, and "
        "that the node has GPUDirect's kernel module.",
    ),
    Rule(
        name="nvidia.nccl_network",
        pattern=r"Bootstrap : no socket interface found|Failed to initialize any NET plugin"
        r"|Error: network [\w ]* not found|ibv_modify_qp failed",
        kind="network",
        advice="NCCL found no working network. Run with NCCL_DEBUG=INFO, and check "
        "NCCL_SOCKET_IFNAME and NCCL_IB_HCA.",
    ),
    Rule(
        name="nvidia.nccl_link",
        pattern=r"NET/IB\w* ?: ?Got completion from peer",
        kind="network",
        echo=True,
        advice="RDMA to a peer failed. If that peer did not fail first, check the links between "
        "the two nodes.",
    ),
    Rule(
        name="nvidia.nccl_timeout",
        pattern=r"Watchdog caught collective operation timeout"
        r"|Received a dump signal due to a collective timeout",
        kind="hang",
        echo=True,
        advice="A collective waited for a rank that never joined it. Set `hang_timeout` below "
        "NCCL's timeout, and trainctl will name that rank.",
    ),
)


@hookimpl
def trainctl_compile() -> list[Step]:
    # In this phase it sees the environment that `activate` and `setup` made.
    return [Step(name="nvidia.versions", run=_VERSIONS)]


@hookimpl
def trainctl_diagnose() -> tuple[Rule, ...]:
    return _RULES
