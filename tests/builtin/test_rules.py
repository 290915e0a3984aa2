import re

import pytest

from planning.kit import plugin
from trainctl import Backend, Machine, Rule, nvidia
from trainctl.builtin import rules

RULES = (*nvidia.trainctl_diagnose(), *rules.RULES)

CAUSES = {
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB": "nvidia.out_of_memory",
    "RuntimeError: CUDA error: uncorrectable ECC error encountered": "nvidia.hardware",
    "NVRM: Xid (PCI:0000:3b:00): 79, pid=1234, GPU has fallen off the bus.": "nvidia.hardware",
    "RuntimeError: The NVIDIA driver on your system is too old (found 11040)": "nvidia.driver",
    "RuntimeError: CUDA error: invalid device ordinal": "nvidia.too_many_workers",
    "NCCL WARN Error: failed to extend /dev/shm/nccl-WU88OE to 9637892 bytes, error: "
    "No space left on device (28)": "nvidia.nccl_shm",
    "NCCL WARN Call to ibv_reg_mr_iova2 failed with error "
    "Cannot allocate memory": "nvidia.nccl_locked_memory",
    "NCCL WARN Bootstrap : no socket interface found": "nvidia.nccl_network",
    "net.cc:626 NCCL WARN Error: network AWS Libfabric not found.": "nvidia.nccl_network",
    "NCCL WARN Error: network  not found.": "nvidia.nccl_network",
    "NCCL WARN Failed to CUDA calloc 536870912 bytes": "nvidia.out_of_memory",
    "Error 804: forward compatibility was attempted on non supported HW": "nvidia.driver",
    "Error 802: system not yet initialized": "nvidia.nvlink_service",
    "MNNVL (cliqueSize 8) is available but not working on this system.": "nvidia.nvlink_service",
    "CUDA error: CUDA-capable device(s) is/are busy or unavailable": "nvidia.busy",
    "NCCL WARN NET/IB : mlx5_3:1 Got async event : port error": "nvidia.dead_link",
    "pyhton: command not found": "core.missing_program",
    "check.fabric: found 0 of 4 rdma devices": "core.fabric",
    "RuntimeError: unable to write to file </torch_12_34_0>: No space left on device": "core.shm",
    "bdb.BdbQuit": "core.breakpoint",
    "MemoryError": "core.host_memory",
    "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB": "core.host_memory",
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000": "core.host_memory",
    "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed.": "core.host_memory",
    "OSError: [Errno 28] No space left on device": "core.disk_full",
    "OSError: [Errno 122] Disk quota exceeded": "core.disk_full",
    "code: -98, name: EADDRINUSE, message: address already in use": "core.port_in_use",
    "OSError: [Errno 24] Too many open files": "core.open_files",
    "LookupError: setuptools-scm was unable to detect version for /w.": "core.version_from_git",
    "git.exc.InvalidGitRepositoryError: /w/code": "core.no_repository",
    "ModuleNotFoundError: No module named 'apex'": "core.missing_module",
    "/usr/bin/python3: No module named train": "core.missing_module",
}
ECHOES = [
    "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4321",
    "RuntimeError: [pair.cc:525] Read error [10.0.0.2]:1234: Connection reset by peer",
    "torch.distributed.DistNetworkError: Connection reset by peer",
    "socketProgressOpt: Call to recv from 10.0.0.2<28601> failed : Connection reset by peer",
    "[unbound_buffer.cc:78] Timed out waiting 1800000ms for recv operation to complete",
    "[Rank 4] Received a dump signal due to a collective timeout from  rank 7 and we will try",
    "[c10d] recvValueWithTimeout failed on SocketImpl(fd=3, addr=[localhost]:34658)",
    "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.",
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting",
    "ncclSystemError: System call failed. socketProgress: Connection closed by remote peer a<478>",
    "NET/IB : Got completion from peer 10.0.0.2<39138> with error 12, opcode 0, vendor err 129",
    "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE)",
]
HARMLESS = [
    "UserWarning: apex is not used (No module named 'apex')",
    "NCCL INFO NET/Plugin: Could not find: libnccl-net.so. Using internal network plugin.",
    "step 10 loss 2.3 memory 71 GiB",
    "ValueError: bad config",
    "run.sh: line 2: numactl: command not found\nValueError: bad config",
    "ConnectionResetError: [Errno 104] Connection reset by peer",
    "ProtocolError('Connection aborted.', ConnectionResetError(104, 'Connection reset by peer'))",
]


def matching(text):
    return [rule for rule in RULES if re.search(rule.pattern, text)]


@pytest.mark.parametrize(("text", "name"), CAUSES.items())
def test_the_first_rule_to_match_is_the_cause(text, name):
    first = matching(text)[0]
    assert (first.name, first.echo) == (name, False)


@pytest.mark.parametrize("text", ECHOES)
def test_an_echo_is_never_taken_for_a_cause(text):
    assert {rule.echo for rule in matching(text)} == {True}


@pytest.mark.parametrize("text", HARMLESS)
def test_ordinary_output_matches_nothing(text):
    assert matching(text) == []


def test_every_rule_has_a_message_here_and_advice():
    matched = {rule.name for text in (*CAUSES, *ECHOES) for rule in matching(text) if rule.advice}
    assert matched == {rule.name for rule in RULES}


def test_a_later_plugins_rules_are_tried_first(planner):
    site = plugin(diagnose=[Rule(name="core.disk_full", pattern="quota")])
    plan = planner("run: t\nplugins: [s]", options={"gpus_per_node": 1}, plugins={"s": site})
    assert list(dict.fromkeys(rule.origin for rule in plan.rules)) == ["s", "nvidia", "core"]
    assert [rule.pattern for rule in plan.rules if rule.name == "core.disk_full"] == ["quota"]


def test_a_clouds_rules_are_tried_before_those_that_its_machine_builds_on(planner):
    cloud = plugin(
        backends=[Backend(name="cloud", schedulers=("paper",), machines=("m",))],
        machines=[Machine(name="m", plugins=("nvidia",))],
        diagnose=[Rule(name="cloud.network", pattern="NET plugin")],
    )
    plan = planner(backend="cloud", plugins={"cloud": cloud})
    assert list(dict.fromkeys(rule.origin for rule in plan.rules)) == ["cloud", "nvidia", "core"]
