"""Failures that are particular to these machines."""

from trainctl import Rule

RULES = (
    Rule(
        name="gke.config_checker",
        pattern=r"NCCL/NET \(shim\).*mismatch enforced",
        kind="network",
        advice="The NCCL plugin's checker refused a setting. Take that variable out of `env`; "
        "the plugin's own script sets it.",
    ),
    Rule(
        name="gke.rxdm",
        pattern=r"RxDM (is )?not ready",
        kind="network",
        advice="NCCL could not reach RxDM. Read the log of the container tcpxo-daemon, and check "
        "that rxdm_image is the release that belongs to the plugin.",
    ),
    Rule(
        name="gke.imex",
        pattern=r"MNNVL \(cliqueSize \d+\) is available but not (working|supported)",
        kind="network",
        advice="NVLink between nodes needs an IMEX channel. Leave the option compute_domain on, "
        "and check NVIDIA's DRA driver.",
    ),
    Rule(
        name="gke.gcsfuse",
        pattern=r"\[Errno 107\] Transport endpoint is not connected: ['\"]/",
        advice="A mount went away. For a bucket, read the log of the container "
        "gke-gcsfuse-sidecar, which may have run out of memory.",
    ),
)

TPU_RULES = (
    Rule(
        name="gke.tpu_memory",
        pattern=r"Ran out of memory in memory space hbm|RESOURCE_EXHAUSTED: .*(?i:allocat|hbm)",
        kind="oom",
        advice="A TPU chip ran out of memory. Lower the batch size or the sequence length, "
        "recompute activations, or take a larger slice.",
    ),
    Rule(
        name="gke.tpu_start",
        pattern=r"Unable to initialize backend 'tpu'|TPU is already in use",
        advice="The TPU runtime did not start. The image needs libtpu, as in `jax[tpu]`, and only "
        "one process on a node may use the chips.",
    ),
)
