"""Messages of libfabric, the Neuron runtime and the Neuron compiler, and what to do about them."""

from __future__ import annotations

from trainctl import Rule

EFA = (
    Rule(
        name="efa.locked_memory",
        pattern=r"Libfabric error: \(-12\)|Failure to post internal receive buffers",
        kind="network",
        advice="EFA could not lock its buffers. Give the nodes unlimited locked memory: "
        "LimitMEMLOCK=infinity for slurmd or containerd.",
    ),
    Rule(
        name="efa.no_rdma",
        pattern=r"EFA device has no rdma-read capability",
        kind="network",
        advice="Set FI_EFA_USE_DEVICE_RDMA to 0 in `env`.",
    ),
    Rule(
        name="efa.fork",
        pattern=r"libfabric EFA provider to work safely when fork\(\)",
        kind="network",
        advice="Leave FI_EFA_FORK_SAFE at 1, or start data loaders with `spawn`.",
    ),
    Rule(
        name="efa.unavailable",
        # "OFI plugin initNet() failed" is left out: healthy single-node jobs print it too.
        pattern=r"Unable to run multi-instance workload|Ofi plugin is not installed",
        kind="network",
        advice="EFA is not usable. The image needs AWS's EFA installer (libfabric), and the nodes "
        "must have been launched with EFA interfaces; `fi_info -p efa` lists them.",
    ),
    Rule(
        name="efa.unreachable",
        pattern=r"Unresponsive receiver",
        kind="network",
        echo=True,
        advice="A peer did not answer over EFA. If no rank failed, check that the nodes share a "
        "subnet, and a security group that allows all traffic to and from itself.",
    ),
)

NEURON = (
    Rule(
        name="neuron.compiler_memory",
        pattern=r"\[F137\] neuronx-cc was forcibly killed",
        kind="oom",
        advice="The compiler ran out of host memory. Set `precompile: first` with a lower "
        "`precompile_jobs`, and delete the graph's model.log, which caches the failure.",
    ),
    Rule(
        name="neuron.stale_lock",
        pattern=r"stale lock in the compile cache",
        advice="A killed compiler leaves its lock for ever. If no job is compiling into this "
        "cache, delete the lock files named; if one is, raise the option lock_timeout.",
    ),
    Rule(
        name="neuron.cached_failure",
        pattern=r"Got a cached failed neff.*Will skip compilation",
        advice="An earlier compilation failed or was interrupted, and the cache remembers it. "
        "Delete the model.log in that folder, or add --retry_failed_compilation to "
        "NEURON_CC_FLAGS.",
    ),
    Rule(
        name="neuron.compile_failed",
        pattern=r"graphs failed to compile|Failed compilation with \[|neuronx-cc failed with",
        advice="The compiler's output is in the graph's model.log. Failures are cached: delete "
        "that file to try the same graph again.",
    ),
    Rule(
        name="neuron.no_graphs",
        pattern=r"neuron_parallel_compile found no graphs",
        advice="The program must run at least one step on the XLA device, and leave the workers' "
        "output and Neuron's INFO lines visible. For any other program, set `precompile: none`.",
    ),
    Rule(
        name="neuron.device_memory",
        pattern=r"Failed to allocate DEVICE memory|nrt_\w+:? status=4\b",
        kind="oom",
        advice="A NeuronCore ran out of memory. Lower the micro batch or sequence length, "
        "recompute activations, or raise tensor or pipeline parallelism.",
    ),
    Rule(
        name="neuron.host_memory",
        pattern=r"TDRV:\w+\s+Failed to allocate HOST memory",
        kind="oom",
        advice="The Neuron runtime could not get host memory. Use fewer data-loader workers, or "
        "set MALLOC_ARENA_MAX lower in `env`.",
    ),
    Rule(
        name="neuron.cores_busy",
        pattern=r"Neuron ?Core\(s\) not available",
        advice="Another process holds the cores, or there are more workers than cores. "
        "`neuron-ls` on that node names the holder.",
    ),
    Rule(
        name="neuron.lnc",
        pattern=r"Mismatch detected between Runtime configuration and NEFF",
        advice="The graph was compiled for another logical-core setting. Give the option lnc the "
        "value that the program passes to the compiler.",
    ),
    Rule(
        name="neuron.driver",
        pattern=r"Unable to determine Neuron Driver version|requires Neuron Driver version",
        advice="The node's Neuron driver is missing, or too old for the image's runtime. Install "
        "a current aws-neuronx-dkms on the node.",
    ),
    Rule(
        name="neuron.version",
        pattern=r"NEFF version mismatch|NEFF version: .* are not supported",
        advice="The compiler is newer than the runtime. Take both from one Neuron release.",
    ),
    Rule(
        name="neuron.hardware",
        host_fault=True,
        pattern=r"Uncorrectable memory error is detected on Neuron device.*Failing execution",
        advice="The device's memory is faulty. Replace the node, then use `rerun --resume`.",
    ),
    Rule(
        name="neuron.collectives_missing",
        pattern=r"Error opening libnccom\.so",
        advice="Install aws-neuronx-collectives in the image, or add its folder to "
        "LD_LIBRARY_PATH.",
    ),
    Rule(
        name="neuron.graphs_differ",
        pattern=r"failed to validate neff across the replica group|mismatching number of cc ops",
        advice="Ranks ran different graphs. Look for code that only some ranks run, such as "
        "printing a tensor on rank 0.",
    ),
    Rule(
        name="neuron.bootstrap",
        pattern=r"No usable listening interface found|Invalid NCCL_COMM_ID",
        kind="network",
        advice="The collectives could not meet. Set CCOM_SOCKET_IFNAME in `env` to the interface "
        "that reaches node 0, and give NEURON_RT_ROOT_COMM_ID an address, not a long name.",
    ),
    Rule(
        name="neuron.execution_timeout",
        pattern=r"FATAL-RT-UNDEFINED-STATE\).* (inference|execution) timeout",
        echo=True,
        advice="A graph ran too long, usually waiting for another rank. If none failed, raise "
        "NEURON_RT_EXEC_TIMEOUT in `env`.",
    ),
    Rule(name="neuron.peer_closed", pattern=r"connection closed by remote peer", echo=True),
)
