import json
import re
import subprocess

import attrs
import pytest
import yaml

import trainctl
import trainctl_gke_a4x
from gke.facts import A4, A4X, BRIDGE, EXAMPLES, GIB, MACHINES, MAX, MEGA, RXDM, TCPXO, ULTRA
from gke.rendering import Pod, example, objects_of, planned, pod
from k8s.rendering import top_of

KUEUE = "kueue.x-k8s.io/podset-"
BLOCK, SUBBLOCK = (f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock"))
NO_LIMITS = {
    "volumes": "true",
    "cpu-limit": "0",
    "memory-limit": "0",
    "ephemeral-storage-limit": "0",
}
ALL_EXAMPLES = (*BRIDGE, "megatron-lm")


def host_path(path):
    return {"hostPath": {"path": path}}


@pytest.mark.parametrize("machine", MACHINES)
def test_a_machine_asks_for_its_own_nodes_and_devices(machine):
    facts, made = MACHINES[machine], pod(machine)
    assert made.spec["nodeSelector"] == {"cloud.google.com/gke-accelerator": facts.accelerator}
    # CPU or memory would name a resource that Cluster Toolkit's queues do not cover.
    assert made.main["resources"]["requests"] == {"nvidia.com/gpu": facts.gpus}
    assert not any("resources" in container for container in made.before.values())
    tolerated = {toleration["key"] for toleration in made.spec["tolerations"]}
    assert "nvidia.com/gpu" in tolerated
    assert "cloud.google.com/impending-node-termination" not in tolerated
    assert ("kubernetes.io/arch" in tolerated) == facts.nvl72
    assert ("arm64" in str(made.spec.get("affinity"))) == facts.nvl72
    assert ("ComputeDomain" in made.objects) == facts.nvl72
    assert made.source("/dev/shm") == {"emptyDir": {"medium": "Memory", "sizeLimit": "250Gi"}}
    assert made.before.get("nccl-plugin-installer", {}).get("image") == facts.installer
    assert made.spec.get("hostNetwork", False) == (machine != MAX)
    assert made.spec.get("hostIPC", False) == (machine == MAX)
    assert not made.prefixed("gke-gcsfuse/")


@pytest.mark.parametrize(
    ("machine", "networks"),
    [
        (A4X, "gvnic-1 rdma-0 rdma-1 rdma-2 rdma-3"),
        (ULTRA, "gvnic-1 rdma-0 rdma-1 rdma-2 rdma-3 rdma-4 rdma-5 rdma-6 rdma-7"),
        (MEGA, "vpc1 vpc2 vpc3 vpc4 vpc5 vpc6 vpc7 vpc8"),
    ],
)
def test_annotations_attach_the_nics_to_an_unprivileged_pod(machine, networks):
    def attached(**options):
        made = pod(machine, network="annotations", **options)
        assert "hostNetwork" not in made.spec
        assert "privileged" not in json.dumps(made.spec)
        assert made.annotations["networking.gke.io/default-interface"] == "eth0"
        return json.loads(made.annotations["networking.gke.io/interfaces"])

    names = ["default", *networks.split()]
    assert attached() == [{"interfaceName": f"eth{i}", "network": n} for i, n in enumerate(names)]
    own = [f"mine-{name}" for name in names[1:]]
    assert [entry["network"] for entry in attached(networks=own)] == ["default", *own]


@pytest.mark.parametrize(("machine", "count"), [(A4X, 4), (MAX, 8), (A4, 8)])
def test_a_dra_claim_attaches_the_nics(machine, count):
    made = pod(machine, network="dra")
    template = made.objects["ResourceClaimTemplate"]
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    assert request["exactly"] == {
        "deviceClassName": "mrdma.google.com",
        "allocationMode": "ExactCount",
        "count": count,
    }
    claim = {"name": "rdma", "resourceClaimTemplateName": template["metadata"]["name"]}
    assert claim in made.spec["resourceClaims"]
    assert {"name": "rdma"} in made.main["resources"]["claims"]
    assert "hostNetwork" not in made.spec


def test_the_host_network_and_an_existing_template_each_replace_the_claim():
    on_host = pod(MAX, host_network=True)
    assert on_host.spec["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert [claim["name"] for claim in on_host.spec["resourceClaims"]] == ["compute-domain-channel"]
    existing = pod(MAX, device_claims={"rdma": "default-rdma"}, privileged=False, host_ipc=False)
    assert existing.spec["resourceClaims"][-1]["resourceClaimTemplateName"] == "default-rdma"
    assert existing.main["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert "hostIPC" not in existing.spec
    assert "ResourceClaimTemplate" not in {**on_host.objects, **existing.objects}


def test_the_plugin_can_come_from_the_node():
    gib = pod(A4, nccl_plugin="host")
    assert not gib.before
    assert gib.source("/usr/local/gib") == host_path("/home/kubernetes/bin/gib")
    assert gib.source("/usr/local/nvidia") == host_path("/home/kubernetes/bin/nvidia")
    plan = planned(MEGA, nccl_plugin="host")
    assert list(Pod(plan).before) == ["tcpxo-daemon"]
    assert {e.name: e.value for e in plan.env}["NCCL_LIB_DIR"] == "/usr/local/nvidia/lib64"


def test_an_image_is_overridden_by_tag_or_by_name():
    def installer(image):
        return pod(A4X, nccl_image=image).before["nccl-plugin-installer"]["image"]

    assert installer("v1.1.2") == f"{GIB}nccl-plugin-gib-arm64:v1.1.2"
    assert installer("mirror.example:5000/gib:1") == "mirror.example:5000/gib:1"


def test_rxdm_is_a_native_sidecar_that_starts_after_the_installer():
    made = pod(MEGA, network="annotations", rxdm_probe=True)
    assert list(made.before) == ["nccl-plugin-installer", "tcpxo-daemon"]
    rxdm = made.before["tcpxo-daemon"]
    assert (rxdm["image"], rxdm["restartPolicy"]) == (RXDM, "Always")
    assert rxdm["securityContext"] == {"capabilities": {"add": ["NET_ADMIN", "NET_BIND_SERVICE"]}}
    assert made.source("/hostsysfs", rxdm) == host_path("/sys")
    assert made.source("/hostprocsysfs", rxdm) == host_path("/proc/sys")
    assert made.source("/dev/aperture_devices") == host_path("/dev/aperture_devices")
    assert rxdm["startupProbe"]["exec"]["command"][-1] == rxdm["env"][-1]["value"]
    devices = yaml.safe_load(made.annotations["devices.gke.io/container.tcpxo-daemon"])
    names = [*(f"nvidia{i}" for i in range(8)), "nvidiactl", "nvidia-uvm", "dmabuf_import_helper"]
    assert devices == [{"path": f"/dev/{name}"} for name in names]


def test_an_older_tcpxo_plugin_brings_its_own_rxdm_and_arguments():
    installer, rxdm = pod(MEGA, nccl_image="v1.0.3").before.values()
    assert installer["command"][-1] == "--nccl-buildtype=221"
    assert rxdm["image"] == f"{TCPXO}tcpgpudmarxd-dev:v1.0.9"
    assert rxdm["command"][-4:] == ["--num_hops=2", "--num_nics=8", "--uid=", "--alsologtostderr"]
    assert rxdm["securityContext"]["privileged"]


@pytest.mark.parametrize(
    ("nodes", "group", "size"), [(64, 1, 16), (18, 1, 18), (20, 1, 10), (144, 1, 18), (144, 32, 16)]
)
def test_slices_divide_the_job_fit_a_domain_and_hold_whole_groups(nodes, group, size):
    assert pod(MAX, {"nodes": nodes}, queue="q", slice_group=group).prefixed(KUEUE) == {
        "required-topology": BLOCK,
        "slice-required-topology": SUBBLOCK,
        "slice-size": str(size),
    }


def test_topology_is_asked_only_of_kueue():
    assert pod(A4, queue="q").prefixed(KUEUE) == {"preferred-topology": "kubernetes.io/hostname"}
    made = pod(A4X)
    assert not made.prefixed(KUEUE)
    assert not made.objects["JobSet"]["spec"].get("suspend")


def test_priorities_pools_and_avoided_nodes():
    options = {"node_pools": ["p1"], "avoid_nodes": ["bad"], "priority_class": "high"}
    made = pod(A4X, queue="q", queue_priority="urgent", **options)
    assert made.objects["JobSet"]["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "urgent"
    assert made.spec["priorityClassName"] == "high"
    (required,) = made.spec["affinity"]["nodeAffinity"].values()
    (term,) = required["nodeSelectorTerms"]
    assert [tuple(test.values()) for test in term["matchExpressions"]] == [
        ("kubernetes.io/arch", "In", ["arm64"]),
        ("cloud.google.com/gke-nodepool", "In", ["p1"]),
        ("kubernetes.io/hostname", "NotIn", ["bad"]),
    ]


@pytest.mark.parametrize("scheduler", ["jobset", "job", "trainjob", "pytorchjob"])
def test_the_flex_start_lease_is_on_the_top_object_and_outlasts_the_time_limit(scheduler):
    made = pod(ULTRA, {"time_limit": "4h"}, scheduler=scheduler, queue="dws", flex_start=True)
    key = "provreq.kueue.x-k8s.io/maxRunDurationSeconds"
    assert top_of(made.objects)["metadata"]["annotations"][key] == str(4 * 3600 + 1800 + 120)
    assert key not in made.annotations
    assert made.spec["nodeSelector"]["cloud.google.com/gke-flex-start"] == "true"
    assert "cloud.google.com/gke-queued" in [item["key"] for item in made.spec["tolerations"]]
    assert not made.prefixed(KUEUE)


def test_a_bucket_is_mounted_by_gcsfuse():
    mounts = {
        "data": {"bucket": "gs://my.data_set/a/b/", "read_only": True},
        "runs": {"bucket": "runs", "options": ["implicit-dirs=false,o=noexec", "o=noatime"]},
    }
    made = pod(A4X, {"mounts": mounts, "output_root": "runs"})
    assert made.prefixed("gke-gcsfuse/") == NO_LIMITS
    assert made.source("/mnt/data")["csi"] == {
        "driver": "gcsfuse.csi.storage.gke.io",
        "readOnly": True,
        "volumeAttributes": {
            "bucketName": "my.data_set",
            "mountOptions": "implicit-dirs,metadata-cache:negative-ttl-secs:0,only-dir=a/b",
            "hostNetworkPodKSA": "true",
        },
    }
    options = made.source("/mnt/runs")["csi"]["volumeAttributes"]["mountOptions"]
    assert options.split(",") == [
        "implicit-dirs=false",
        *("metadata-cache:negative-ttl-secs:0", "metadata-cache:ttl-secs:0"),
        *("o=noexec", "o=noatime"),
    ]


def test_a_writable_buckets_cache_can_be_turned_on():
    made = pod(
        A4X, {"mounts": {"b": {"bucket": "runs", "options": ["metadata-cache:ttl-secs:-1"]}}}
    )
    options = made.source("/mnt/b")["csi"]["volumeAttributes"]["mountOptions"].split(",")
    assert [word for word in options if ":ttl-secs" in word] == ["metadata-cache:ttl-secs:-1"]


@pytest.mark.parametrize("machine", [A4, "tpu-v6e", "generic"])
def test_spot_and_reservations_select_their_nodes_on_any_machine(machine):
    spot = pod(machine, spot=True).spec
    assert spot["nodeSelector"]["cloud.google.com/gke-spot"] == "true"
    assert "cloud.google.com/gke-spot" in [item["key"] for item in spot["tolerations"]]
    selector = pod(machine, reservation="owner/block-1").spec["nodeSelector"]
    prefix = "cloud.google.com/reservation-"
    reserved = {key.removeprefix(prefix): selector[key] for key in selector if prefix in key}
    assert reserved == {"name": "block-1", "project": "owner", "affinity": "specific"}


def test_a_cluster_of_spot_nodes_draws_the_warning_on_grace():
    site = trainctl.Site(facts={"node_labels": {"cloud.google.com/gke-spot": "true"}})
    (problem,) = trainctl_gke_a4x.trainctl_validate(attrs.evolve(planned(A4), site=site))
    assert "about 15s" in problem.message


@pytest.mark.parametrize(("machine", "count"), [(A4X, 4), (MAX, 8), (A4, 8)])
def test_a_claim_for_nics_has_the_count_that_kueue_needs(machine, count):
    template = pod(machine, network="dra").objects["ResourceClaimTemplate"]
    (request,) = template["spec"]["spec"]["devices"]["requests"]
    assert request["exactly"]["allocationMode"] == "ExactCount"
    assert request["exactly"]["count"] == count


def test_a_claim_gets_the_sidecar_of_its_driver_or_else_gcsfuses():
    def sidecars(driver):
        site = trainctl.Site(facts={"claim_drivers": {"data": driver} if driver else {}})
        pieces = trainctl_gke_a4x.trainctl_resources(attrs.evolve(plan, site=site))
        keys = [key for piece in pieces for key in getattr(piece, "annotations", ())]
        return [key.partition("/")[0] for key in keys if key.endswith("/volumes")]

    plan = planned(A4X, {"mounts": {"data": {"claim": "data"}}})
    assert Pod(plan).prefixed("gke-gcsfuse/") == NO_LIMITS
    assert pod(A4X, workdir_claim="work").prefixed("gke-gcsfuse/") == NO_LIMITS
    assert sidecars("gcsfuse.csi.storage.gke.io") == ["gke-gcsfuse"]
    assert sidecars("parallelstore.csi.storage.gke.io") == ["gke-parallelstore"]
    assert sidecars("lustre.csi.storage.gke.io") == []


def test_local_ssd_is_a_host_path_or_goes_with_the_pod():
    host = host_path("/mnt/stateful_partition/kube-ephemeral-ssd")
    assert pod(MEGA, local_ssd="/ssd").source("/ssd") == host
    made = pod(MEGA, local_ssd="/ssd", local_ssd_source="ephemeral")
    assert made.source("/ssd") == {"emptyDir": {}}
    assert made.spec["nodeSelector"]["cloud.google.com/gke-ephemeral-storage-local-ssd"] == "true"


def test_other_backends_can_use_the_machines_and_the_buckets():
    assert "nccl-plugin-installer" in pod(A4, backend="kubeflow").before
    keys = {"plugins": ["gke_a4x"], "mounts": {"data": {"bucket": "data"}}}
    assert "csi" in pod("generic", keys, backend="k8s").source("/mnt/data")
    with pytest.raises(trainctl.UsageError, match="cannot run under"):
        planned(A4, backend="slurm")


@pytest.mark.parametrize(
    ("machine", "keys", "options", "message"),
    [
        (A4X, {"nodes": 20}, {"slice_size": 16}, "does not divide 20 nodes"),
        (A4X, {"nodes": 40}, {"slice_size": 20}, "does not fit an NVLink domain"),
        (MAX, {"nodes": 18}, {"slice_group": 32}, "whole groups of 32"),
        (A4X, {}, {"gpus_per_node": 2}, "takes whole nodes"),
        (MEGA, {}, {"network": "dra"}, "choose host or annotations"),
        (MAX, {}, {"network": "annotations"}, "choose dra or host"),
        (MAX, {}, {"network": "dra", "host_network": True}, "leave out one"),
        (A4, {}, {"device_claims": {"rdma": "t"}}, "network to dra"),
        (A4, {}, {"networks": ["a"]}, "needs `network: annotations`"),
        (A4, {}, {"network": "annotations", "networks": ["a"]}, "A4 needs 9"),
        (MAX, {}, {"nccl_plugin": "pod"}, "choose apt or image"),
        (MEGA, {}, {"nccl_image": "v9"}, "set the option rxdm_image"),
        (A4, {}, {"nccl_image": "a b"}, "a tag"),
        (A4, {}, {"flex_start": True}, "set the option queue"),
        (A4, {}, {"flex_start_duration": "1h"}, "needs flex_start"),
        (A4, {}, {"flex_start_duration": "8d"}, "between 10m and 7d"),
        (A4, {"time_limit": "8d"}, {"flex_start": True, "queue": "q"}, "shorten `time_limit`"),
        (A4, {"mounts": {"d": {"bucket": "s3://x"}}}, {}, "not a GCS bucket"),
        (A4, {}, {"spot": True, "reservation": "r"}, "spot and reservation ask for different"),
        (A4, {}, {"reservation": "projects/p/reservations/r"}, "NAME or PROJECT/NAME"),
        (A4, {}, {"local_ssd": "ssd"}, "an absolute path"),
    ],
)
def test_what_cannot_work_is_refused(machine, keys, options, message):
    with pytest.raises(trainctl.UsageError, match=message):
        planned(machine, keys, **options)


@pytest.mark.parametrize(
    ("machine", "keys", "options", "message"),
    [
        (A4X, {}, {}, "without Kueue"),
        (A4X, {"nodes": 19}, {"queue": "q"}, "no size from 2 to 18 divides 19"),
        (A4X, {}, {"queue": "q", "flex_start": True}, "with flex_start"),
        (MEGA, {"env": {"NCCL_P2P_NET_CHUNKSIZE": "2097152"}}, {}, "its checker"),
        (MEGA, {}, {"rxdm_image": "v1.0.9"}, "released with RxDM v1.0.21"),
        (A4, {}, {"doca_version": "3.2.0"}, "no effect"),
        (A4, {}, {"tpu_topology": "2x4"}, "no effect"),
        ("tpu-v5e", {}, {"network": "dra"}, "no effect"),
        (A4, {}, {"spot": True}, "about 15s, not their grace of 120s"),
        (A4, {}, {"node_selector": {"cloud.google.com/gke-spot": "true"}}, "about 15s"),
        (A4, {"stop": {"grace": "15s"}}, {"spot": True}, None),
        (A4X, {"nodes": 64}, {"queue": "q"}, None),
        (MEGA, {"env": {"NCCL_CROSS_NIC": "0", "LR": "1"}}, {}, None),
    ],
)
def test_what_may_go_wrong_draws_one_warning(machine, keys, options, message):
    warnings = [text for text in planned(machine, keys, **options).warnings if "[gke_a4x]" in text]
    assert [message in text for text in warnings] == [True] * bool(message)


@pytest.mark.parametrize(
    ("rule", "line"),
    [
        ("config_checker", "NCCL WARN NCCL/NET (shim) mismatch enforced: NCCL_PROTO=Simple"),
        ("rxdm", "NCCL WARN NET/FasTrak: Timeout: RxDM not ready after 30 seconds"),
        ("imex", "NCCL WARN MNNVL (cliqueSize 8) is available but not working on this system"),
        ("gcsfuse", "OSError: [Errno 107] Transport endpoint is not connected: '/mnt/runs/a'"),
    ],
)
def test_a_rule_explains_a_failure(rule, line):
    assert next(r.name for r in planned().rules if re.search(r.pattern, line)) == f"gke.{rule}"


def test_the_bridge_recipes_are_short():
    for name in BRIDGE:
        assert len((EXAMPLES / name / "trainctl.yaml").read_text().splitlines()) <= 40


@pytest.mark.parametrize("name", ALL_EXAMPLES)
def test_every_script_of_an_example_is_valid_shell(name):
    plan = example(name)
    items = [*(step for steps in plan.steps.values() for step in steps), *plan.wrappers]
    for script in (*(item.run for item in items), plan.command[4]):
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize("name", BRIDGE)
def test_the_node_count_is_written_once(name):
    assert not re.search(r"\b256\b", (EXAMPLES / name / "trainctl.yaml").read_text())
    objects = objects_of(example(name, {"nodes": 32}))
    job = objects["JobSet"]["spec"]["replicatedJobs"][0]["template"]["spec"]
    assert job["parallelism"] == job["completions"] == 32
    assert objects["ComputeDomain"]["spec"]["numNodes"] == 32


def test_nothing_names_the_default_namespace_or_hides_the_controllers_service():
    objects = objects_of(example("llama31-405b", namespace="research", queue="a4x-max"))
    assert {item["metadata"]["namespace"] for item in objects.values()} == {"research"}
    assert "default" not in json.dumps(objects["JobSet"])
    assert "Service" not in objects


def test_the_token_is_in_no_manifest(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_very_private")
    objects = objects_of(example("qwen3-235b"))
    assert objects["Secret"]["data"]["HF_TOKEN"] == ""
    assert "very_private" not in json.dumps(objects)
