"""Rules that GPU vendors' plugins share, since AMD's RCCL fails in the words of NCCL."""

from __future__ import annotations

from trainctl import Rule


def nccl_rules(plugin: str) -> tuple[Rule, ...]:
    return (
        Rule(
            name=f"{plugin}.too_many_workers",
            pattern=r"invalid device ordinal|Duplicate GPU detected",
            advice="Each worker needs a GPU of its own. Lower `procs_per_node`, and choose the "
            "device by LOCAL_RANK.",
        ),
        Rule(
            name=f"{plugin}.nccl_shm",
            pattern=r"Error while (creating|attaching to) shared memory segment"
            r"|failed to extend /dev/shm/nccl",
            advice="NCCL found too little room in /dev/shm. Give the container more.",
        ),
        Rule(
            name=f"{plugin}.nccl_locked_memory",
            pattern=r"ibv_(reg_mr\w*|create_cq|create_qp) failed",
            kind="network",
            advice="NCCL could not set up RDMA. Check that `ulimit -l` is unlimited in the job, "
            "and that the node has the kernel module for RDMA from GPUs.",
        ),
        Rule(
            name=f"{plugin}.nccl_network",
            pattern=r"Bootstrap : no socket interface found|Failed to initialize any NET plugin"
            r"|Error: network [\w ]* not found|ibv_modify_qp failed",
            kind="network",
            advice="NCCL found no working network. Run with NCCL_DEBUG=INFO, and check "
            "NCCL_SOCKET_IFNAME and NCCL_IB_HCA.",
        ),
        Rule(
            name=f"{plugin}.dead_link",
            pattern=r"NET/IB\w* ?: .*Got (non-fatal )?async (fatal )?event.*: "
            r"(port error|local catastrophic error)",
            kind="network",
            host_fault=True,
            advice="An RDMA port of this node went down. Check its cable and its card.",
        ),
        Rule(
            name=f"{plugin}.nccl_link",
            pattern=r"NET/IB\w* ?: ?Got completion from peer",
            kind="network",
            echo=True,
            advice="RDMA to a peer failed. If that peer did not fail first, check the links "
            "between the two nodes.",
        ),
        Rule(
            name=f"{plugin}.nccl_timeout",
            pattern=r"Watchdog caught collective operation timeout"
            r"|Received a dump signal due to a collective timeout",
            kind="hang",
            echo=True,
            advice="A collective waited for a rank that never joined it. Set `hang_timeout` below "
            "NCCL's timeout, and trainctl will name that rank.",
        ),
    )
