"""Each message is as the vendor's code, manual or issue tracker prints it."""

import re

import pytest

from aws.rig import planned
from trainctl_aws_trn import rules

MESSAGES = {
    "efa.locked_memory": "Libfabric error: (-12) Cannot allocate memory",
    "efa.no_rdma": "FI_EFA_USE_DEVICE_RDMA=1 was set by user, but EFA device has no rdma-read "
    "capability.  Application will abort().",
    "efa.fork": "For the libfabric EFA provider to work safely when fork()",
    "efa.unavailable": "Unable to run multi-instance workload.  Ofi plugin is not installed or "
    "EFA is not enabled",
    "efa.unreachable": "Unresponsive receiver. This error is typically caused by",
    "neuron.compiler_memory": "Failed compilation with ['neuronx-cc']:\n[F137] neuronx-cc was "
    "forcibly killed - This most commonly occurs due to insufficient system memory.",
    "neuron.cached_failure": "INFO ||NCC_WRAPPER||: Got a cached failed neff at /c/model.neff. "
    "Will skip compilation, please set --retry_failed_compilation for recompilation.",
    "neuron.compile_failed": "RuntimeError: neuronx-cc failed with 1",
    "neuron.device_memory": "ERROR TDRV:dmem_alloc_internal   Failed to allocate DEVICE memory "
    "(95079808 bytes): ret=-12",
    "neuron.host_memory": "TDRV:dmem_alloc_internal  Failed to allocate HOST memory",
    "neuron.cores_busy": "Logical Neuron Core(s) not available - Requested:32 Available:0",
    "neuron.lnc": "NRT:nrt_load_util  Mismatch detected between Runtime configuration and NEFF.",
    "neuron.driver": "ERROR   NRT:nrt_init      Unable to determine Neuron Driver version.",
    "neuron.version": "ERROR NEFF:neff_parse NEFF version: 2.0, features: 0x100 are not supported.",
    "neuron.hardware": "Uncorrectable memory error is detected on Neuron device: 5:1 metadata: "
    "0x2. Failing execution.",
    "neuron.collectives_missing": "NCCL init error: Error opening libnccom.so, cannot use",
    "neuron.graphs_differ": "ERROR   ENC:validate_neff_cc_ops  [nec_dev 0] mismatching number of "
    "cc ops, expected 3 received 6.",
    "neuron.bootstrap": "No usable listening interface found",
    "neuron.execution_timeout": "ERROR  TDRV:exec_consume_infer_status_notifications "
    "(FATAL-RT-UNDEFINED-STATE) inference timeout (600000 ms) on Neuron Device 0 NC 0",
    "neuron.peer_closed": "RX, connection closed by remote peer",
}
HARMLESS = [
    "Timeout waiting for RX (waited 120 sec) - retrying",
    "OFI plugin initNet() failed is EFA enabled?",
    "Got a cached failed neff at /c/model.neff. With eror log: [None]. Retrying...",
    "Total failed compilations: 0",
    "Uncorrectable memory error is detected on Neuron device: 5:1 metadata: 0x2. The error might "
    "cause incorrect computational results",
]


def test_each_real_message_gets_its_rule_and_harmless_ones_get_none():
    planned_rules = planned().rules

    def first_match(text):
        return next((rule.name for rule in planned_rules if re.search(rule.pattern, text)), None)

    assert {name: first_match(text) for name, text in MESSAGES.items()} == {n: n for n in MESSAGES}
    assert [first_match(text) for text in HARMLESS] == [None] * len(HARMLESS)


def test_every_rule_has_a_message_here_or_in_the_precompile_tests():
    names = {rule.name for rule in (*rules.EFA, *rules.NEURON)}
    assert names - MESSAGES.keys() == {"neuron.stale_lock", "neuron.no_graphs"}


@pytest.mark.parametrize("rule", ["efa.unreachable", "neuron.peer_closed"])
def test_losing_a_peer_is_an_echo(rule):
    assert [found.echo for found in planned().rules if found.name == rule] == [True]
