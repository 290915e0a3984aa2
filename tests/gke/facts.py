"""What Google publishes about each machine and recipe, written apart from the plugin's tables."""

from pathlib import Path
from typing import NamedTuple

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
GIB = "us-docker.pkg.dev/gce-ai-infra/gpudirect-gib/"
TCPXO = "us-docker.pkg.dev/gce-ai-infra/gpudirect-tcpxo/"
RXDM = f"{TCPXO}tcpgpudmarxd-dev:v1.0.21"

A4X, MAX, A4 = "a4x-highgpu-4g", "a4x-maxgpu-4g-metal", "a4-highgpu-8g"
ULTRA, MEGA = "a3-ultragpu-8g", "a3-megagpu-8g"


class Facts(NamedTuple):
    accelerator: str
    gpus: int
    nvl72: bool
    installer: str | None


MACHINES = {
    A4X: Facts("nvidia-gb200", 4, True, f"{GIB}nccl-plugin-gib-arm64:v1.1.0"),
    MAX: Facts("nvidia-gb300", 4, True, None),
    A4: Facts("nvidia-b200", 8, False, f"{GIB}nccl-plugin-gib:v1.1.1"),
    ULTRA: Facts("nvidia-h200-141gb", 8, False, f"{GIB}nccl-plugin-gib:v1.1.0"),
    MEGA: Facts("nvidia-h100-mega-80gb", 8, False, f"{TCPXO}nccl-plugin-gpudirecttcpx-dev:v1.0.15"),
}

# Each flag in order, with its value for Llama and for Qwen.
_BRIDGE_FLAGS = """
model_family_name llama qwen
model_recipe_name llama31_405b qwen3_235b_a22b
config_variant v2 v2
gpu gb300 gb300
num_gpus {gpus} {gpus}
gpus_per_node 4 4
compute_dtype fp8_cs fp8_mx
seq_length 8192 4096
global_batch_size 1536 8192
micro_batch_size 1 2
tensor_model_parallel_size 4 1
pipeline_model_parallel_size 8 4
virtual_pipeline_model_parallel_size 4 12
context_parallel_size 1 1
expert_model_parallel_size 1 32
expert_tensor_parallel_size 1 1
cuda_graph_impl - local
cuda_graph_scope - full_iteration
moe_a2a_overlap - true
moe_flex_dispatcher_backend - hybridep
max_steps 50 50
"""
_BRIDGE_OVERRIDES = [
    "logger.log_throughput=True",
    "train.manual_gc_interval=100",
    "dist.distributed_timeout_minutes=10",
]
_BRIDGE_ENV = """
PYTHONUNBUFFERED 1 1
CUDA_DEVICE_MAX_CONNECTIONS 32 32
NCCL_RAS_ENABLE 0 0
NVTE_FWD_LAYERNORM_SM_MARGIN 16 20
NVTE_BWD_LAYERNORM_SM_MARGIN 16 20
NCCL_P2P_NET_CHUNKSIZE 2097152 -
CUDNNFE_CLUSTER_OVERLAP_MARGIN - 8
NCCL_IB_SPLIT_DATA_ON_QPS - 1
NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN - 32
NVLINK_DOMAIN_SIZE - 72
USE_MNNVL - 1
NVTE_CUTEDSL_FUSED_GROUPED_MLP - 1
PYTORCH_CUDA_ALLOC_CONF - graph_capture_record_stream_reuse:True
TORCH_NCCL_AVOID_RECORD_STREAMS - 0
TORCH_NCCL_HIGH_PRIORITY - 1
TRANSFORMERS_OFFLINE - 1
HF_HUB_OFFLINE - 0
MEGATRON_CONFIG_LOCK_DIR - /tmp/{local_rank}
GLOO_SOCKET_IFNAME eth0 eth0
NCCL_DEBUG WARN WARN
NCCL_TUNER_CONFIG_PATH - -
"""
BRIDGE = ("llama31-405b", "qwen3-235b")


def _column(table, example):
    rows = map(str.split, table.strip().splitlines())
    return {name: values[BRIDGE.index(example)] for name, *values in rows}


def bridge_arguments(example, gpus):
    flags = _column(_BRIDGE_FLAGS.format(gpus=gpus), example)
    words = [word for name, value in flags.items() if value != "-" for word in (f"--{name}", value)]
    return words + _BRIDGE_OVERRIDES


def bridge_environment(example, local_rank):
    values = _column(_BRIDGE_ENV.format(local_rank=local_rank), example)
    return {name: None if value == "-" else value for name, value in values.items()}


MAX_LIBRARIES = (
    "/usr/local/cuda/compat/lib:/usr/lib/aarch64-linux-gnu:/usr/lib/aarch64-linux-gnu/libibverbs:"
    "/usr/lib/libibverbs:/usr/local/nccl-plugin/lib64:/usr/local/nvidia/lib64"
)

MEGATRON_FLAGS = """
tensor-model-parallel-size=1 pipeline-model-parallel-size=1 num-layers=32 hidden-size=4096
ffn-hidden-size=11008 num-attention-heads=32 seq-length=4096 max-position-embeddings=4096
normalization=RMSNorm tokenizer-type=Llama2Tokenizer use-mcore-models swiglu
untie-embeddings-and-output-weights no-position-embedding use-rotary-position-embeddings fp16
use-flash-attn use-distributed-optimizer no-masked-softmax-fusion attention-softmax-in-fp32
overlap-grad-reduce overlap-param-gather micro-batch-size=2 global-batch-size=1024 train-iters=2000
log-interval=1 eval-iters=0 eval-interval=1000 num-workers=4 split=949,50,1 lr=6.0e-5 min-lr=6.0e-6
lr-decay-style=cosine lr-warmup-iters=0 lr-decay-iters=430000 weight-decay=0.1 adam-beta1=0.9
adam-beta2=0.95 clip-grad=1.0 init-method-std=0.006 profile profile-step-start=40
profile-step-end=45 profile-ranks=0 data-path=/ssd/.cache/wikipedia-tokenized-for-llama2
data-cache-path={output}/data-cache
tokenizer-model=/ssd/.cache/llama-2-7b-megatron-checkpoint/tokenizer.model
"""
MEGATRON_ENV = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "OMP_NUM_THREADS": "12",
    "NVTE_FWD_LAYERNORM_SM_MARGIN": "8",
    "NVTE_BWD_LAYERNORM_SM_MARGIN": "8",
    "NCCL_LIB_DIR": "/usr/local/nccl-plugin/lib64",
    "NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY": "/dev/aperture_devices",
    "NCCL_PROTO": "Simple,LL128",
    "NCCL_ALGO": None,
}


def megatron_arguments(output):
    flags = MEGATRON_FLAGS.format(output=output).split()
    return [word for flag in flags for word in f"--{flag}".split("=")]
