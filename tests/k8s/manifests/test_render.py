import base64
import os
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainctl_k8s as k8s
from k8s.rendering import by_name, pod_of, rendered, request_for, template_of, top_of
from trainctl import Mount, UsageError
from trainctl_k8s.client.kinds import CONFIG_MAP
from trainctl_k8s.manifests.names import dns_name

pytestmark = pytest.mark.usefixtures("sandbox")

DNS_LABEL = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"


def test_render_imports_no_client_and_shows_no_secret(sandbox):
    sandbox.recipe(run="true", image="i:1", secrets=["HF_TOKEN"])
    command = [sys.executable, "-X", "importtime", "-m", "trainctl", "render", "-b", "kubeflow"]
    env = {**sandbox.env, "HF_TOKEN": "hf_private"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert "HF_TOKEN: ''" in done.stdout
    assert "hf_private" not in done.stdout
    assert not re.search(r"\| +(kubernetes|urllib3|websocket)$", done.stderr, re.MULTILINE)


# The third node brings the test in pairs, and the 1,001st a Service.
@pytest.mark.parametrize("sizes", [(3, 1000), (1001, 16384)])
def test_the_manifest_does_not_grow_with_the_nodes(scheduler, sizes):
    small, large = (request_for(scheduler, nodes=nodes).text for nodes in sizes)
    assert len(large) - len(small) < 60
    assert large.count("\n") == small.count("\n")


@pytest.mark.parametrize("name", ["My.Model_" + "X" * 51, "7b", "模型", "-"])
def test_any_name_leaves_room_for_the_longest_pod_name(name):
    objects = rendered("jobset", name=name, nodes=16384)
    assert re.fullmatch(DNS_LABEL, objects["JobSet"]["metadata"]["name"] + "-node-0-16383-abcde")


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(min_size=1, max_size=80))
def test_derived_names_are_valid_and_stay_distinct(text):
    assert re.fullmatch(DNS_LABEL, dns_name(text))
    assert dns_name(text) != dns_name(text + "_")


def test_every_object_is_in_the_namespace_and_pods_opt_out_of_istio(scheduler):
    objects = rendered(scheduler, {"namespace": "research"}, labels={"team": "a"})
    assert {item["metadata"]["namespace"] for item in objects.values()} == {"research"}
    assert {item["metadata"]["labels"]["team"] for item in objects.values()} == {"a"}
    metadata = template_of(objects)["metadata"]
    for field in ("labels", "annotations"):
        assert metadata[field]["sidecar.istio.io/inject"] == "false"


def test_a_plain_job_asks_for_nothing_special():
    pod = pod_of()
    assert not {"hostNetwork", "hostIPC", "resourceClaims", "tolerations"} & set(pod)
    assert not {"securityContext", "resources"} & set(pod["containers"][0])
    assert by_name(pod["volumes"])["trainctl-shm"]["emptyDir"] == {"medium": "Memory"}


def test_the_time_limit_is_no_deadline_and_the_grace_covers_finalize(scheduler):
    keys = {"stop": {"grace": "10m"}, "finalize": [{"run": "true", "timeout": "5m"}]}
    assert "activeDeadlineSeconds" not in request_for(scheduler, time_limit="1m").text
    assert pod_of(scheduler, **keys)["terminationGracePeriodSeconds"] > 900


def test_options_shape_the_pod():
    options = {
        "gpus_per_node": 8,
        "cpu": "4",
        "memory": "64Gi",
        "resources": {"rdma/ib": 1},
        "service_account": "trainer",
        "image_pull_secrets": ["ngc"],
        "priority_class": "high",
        "node_selector": {"pool": "a"},
        "host_network": True,
        "device_claims": {"nic": "all-nics"},
        "sidecars": [{"name": "proxy", "command": ["proxy"]}],
        "init_containers": [{"name": "stage", "image": "tools:1"}],
    }
    pod = pod_of("job", options, [k8s.NodeSelector("pool", "b")], procs_per_node=2)
    limits = {"nvidia.com/gpu": 8, "memory": "64Gi", "rdma/ib": 1}
    assert pod["containers"][0]["resources"] == {
        "limits": limits,
        "requests": {**limits, "cpu": "4"},
        "claims": [{"name": "nic"}],
    }
    assert pod["resourceClaims"] == [{"name": "nic", "resourceClaimTemplateName": "all-nics"}]
    assert (pod["serviceAccountName"], pod["priorityClassName"]) == ("trainer", "high")
    assert (pod["nodeSelector"], pod["imagePullSecrets"]) == ({"pool": "a"}, [{"name": "ngc"}])
    assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert pod["tolerations"][0]["key"] == "nvidia.com/gpu"
    proxy, stage = pod["initContainers"]
    assert (proxy["restartPolicy"], proxy["image"]) == ("Always", "registry.invalid/i:1")
    assert "restartPolicy" not in stage
    assert "trainctl-secrets" not in by_name(stage["volumeMounts"])


def test_a_plugins_text_is_not_expanded_by_the_kubelet():
    piece = k8s.InitContainer(name="a", command=("echo", "$(HOME)$$"), env={"X": "$(HOME)"})
    container = pod_of(pieces=[piece])["initContainers"][0]
    assert container["command"] == ["echo", "$$(HOME)$$$$"]
    assert container["env"] == [{"name": "X", "value": "$$(HOME)"}]


def test_text_that_kubectl_would_take_for_another_type_is_quoted():
    text = request_for(labels={"a": "y", "b": "1e5", "c": "0o17"}).text
    assert all(line in text for line in ("a: 'y'", "b: '1e5'", "c: '0o17'"))


def test_one_claim_is_one_volume_however_often_it_is_mounted():
    mounts = [Mount(name="My_Data", claim="nfs", read_only=True)]
    pod = pod_of("job", {"workdir_claim": "nfs"}, mounts)
    assert len([v for v in pod["volumes"] if "persistentVolumeClaim" in v]) == 1
    at = {m["mountPath"]: m for m in pod["containers"][0]["volumeMounts"]}
    assert at["/mnt/My_Data"]["name"] == at["/trainctl/shared"]["name"]
    assert at["/mnt/My_Data"]["readOnly"] and "readOnly" not in at["/trainctl/shared"]


def test_an_nvlink_machine_gets_a_compute_domain_on_any_cluster(scheduler):
    objects = rendered(scheduler, {"machine": "gb200-nvl72"}, nodes=16)
    domain, pod = objects["ComputeDomain"]["spec"], template_of(objects)["spec"]
    assert domain["numNodes"] == 16
    (claim,) = pod["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == domain["channel"]["resourceClaimTemplate"]["name"]
    assert pod["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]


def test_a_queue_suspends_the_top_object_and_slices_its_pods(scheduler):
    options = {"machine": "gb200-nvl72", "queue": "q", "queue_priority": "p"}
    options |= {"topology_required": "block", "topology_slices": "rack", "slice_group": 32}
    objects = rendered(scheduler, options, nodes=144)
    top, pod = top_of(objects), template_of(objects)["metadata"]
    assert top["spec"].get("runPolicy", top["spec"])["suspend"] is True
    assert top["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "q"
    assert top["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "p"
    assert "kueue.x-k8s.io/queue-name" not in pod["labels"]
    # 18 nodes would fit the rack, but split a group of 32 ranks.
    assert pod["annotations"]["kueue.x-k8s.io/podset-slice-size"] == "16"
    assert pod["annotations"]["kueue.x-k8s.io/podset-required-topology"] == "block"
    assert "suspend:" not in request_for(scheduler).text


def test_a_patch_merges_by_name_under_every_scheduler(scheduler):
    container = {"name": "node", "env": [{"name": "A", "value": "1"}]}
    container["securityContext"] = {"readOnlyRootFilesystem": True}
    patch = {"spec": {"schedulerName": "mine", "containers": [container]}}
    pod = pod_of(scheduler, {"pod_patch": patch})
    (container,) = pod["containers"]
    assert pod["schedulerName"] == "mine"
    assert {"A", "TRAINCTL_NODE_RANK"} <= set(by_name(container["env"]))
    assert "/tmp" in [mount["mountPath"] for mount in container["volumeMounts"]]


SLICED = {"machine": "gb200-nvl72", "queue": "q", "topology_slices": "rack"}


def patching_node(**fields):
    return {"options": {"pod_patch": {"spec": {"containers": [{"name": "node", **fields}]}}}}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"image": None}, "needs an image"),
        ({"labels": {"team": "a b"}}, "cannot take the label team"),
        ({"nodes": 20, "options": {**SLICED, "slice_size": 16}}, "does not divide 20 nodes"),
        ({"nodes": 20, "options": {**SLICED, "slice_size": 20}}, "does not fit an NVLink domain"),
        ({"nodes": 19, "options": {**SLICED, "slice_group": 8}}, "cannot be cut"),
        ({"options": {"queue_priority": "p"}}, "needs the option queue"),
        ({"options": {"pod_patch": {"hostIPC": True}}}, "map of `metadata` and `spec`"),
        ({"options": {"pod_patch": {"spec": {"containers": [{"name": "x"}]}}}}, "option sidecars"),
        ({"options": {"pod_patch": {"spec": {"volumes": "x"}}}}, "spec.volumes must be a list"),
        ({"options": {"pod_patch": {"spec": {"restartPolicy": "Always"}}}}, "restartPolicy"),
        ({"options": {"pod_patch": {"spec": {"volumes": None}}}}, "cannot remove volumes"),
        (patching_node(command=["python", "train.py"]), "cannot change command"),
        (patching_node(args=["--fast"]), "cannot change command or args"),
        (patching_node(image=None), r"containers\[0\].image must be text"),
        (patching_node(volumeMounts=[{"name": "v"}]), r"\].mountPath must be text"),
        ({"options": {"sidecars": [{"name": None}]}}, "name must be text"),
        ({"options": {"tolerations": ["gpu"]}}, "tolerations must be a map"),
        ({"options": {"volumes": {"v": {"source": "x"}}}}, "must be a map"),
        ({"pieces": [Mount(name="m", claim="c", at="/trainctl/work")]}, "in trainctl's way"),
        ({"pieces": [Mount(name="m", bucket="b")]}, "cannot mount the bucket b"),
        ({"pieces": [k8s.Sidecar(name="s", mounts={"v": "/v"})]}, "mounts v"),
        ({"pieces": [k8s.RestartOnFailure()]}, "scheduler to pytorchjob"),
        ({"scheduler": "trainjob", "options": {"keep_finished": "1d"}}, "run it again"),
    ],
)
def test_what_cannot_work_is_refused(keys, words):
    with pytest.raises(UsageError, match=words):
        request_for(**keys)


def test_large_code_needs_a_claim(sandbox):
    (sandbox.project / "table.bin").write_bytes(os.urandom(1 << 20))
    with pytest.raises(UsageError, match="option workdir_claim"):
        request_for(code=".")
    files = dict(request_for("job", {"workdir_claim": "nfs"}, code=".").data.owned({}))[CONFIG_MAP]
    assert list(files["binaryData"]) == ["agent.pyz"]


def test_the_agent_leaves_the_room_for_code_that_the_manual_promises(sandbox):
    (sandbox.project / "table.bin").write_bytes(os.urandom(700 << 10))
    owned = request_for("pytorchjob", code=".").data.owned({})
    sizes = [
        sum(
            map(
                len, [*map(base64.b64decode, files["binaryData"].values()), *files["data"].values()]
            )
        )
        for kind, files in owned
        if kind == CONFIG_MAP
    ]
    assert 700 << 10 < max(sizes) < 1 << 20


def test_an_output_folder_on_no_volume_draws_a_warning():
    (warning,) = request_for("job", {"workdir_claim": "nfs"}, output_dir="/results").warnings
    assert "/results is on no lasting volume" in warning
    assert request_for("job", {"workdir_claim": "nfs"}).warnings == ()


def test_a_pytorchjob_has_no_master_and_frees_its_devices():
    spec = rendered("pytorchjob", nodes=3)["PyTorchJob"]["spec"]
    assert list(spec["pytorchReplicaSpecs"]) == ["Worker"]
    assert spec["pytorchReplicaSpecs"]["Worker"]["replicas"] == 3
    assert spec["runPolicy"]["cleanPodPolicy"] == "Running"


@pytest.mark.parametrize(
    ("version", "options", "field"),
    [
        ("2.3", {"host_network": True}, "hostNetwork"),
        ("2.3", {"machine": "gb200-nvl72"}, "resourceClaims"),
        ("2.3", {"sidecars": [{"name": "s"}]}, "initContainers"),
        ("2.3", {"priority_class": "high"}, "priorityClassName"),
        ("2.1", {"pod_patch": {"spec": {"securityContext": {"runAsUser": 1}}}}, "securityContext"),
        ("2.0", {"image_pull_secrets": ["ngc"]}, "imagePullSecrets"),
        ("2.0", {"annotations": {"a": "b"}}, r"annotations \(a\)"),
    ],
)
def test_an_existing_runtime_refuses_what_it_would_drop(version, options, field):
    options = {"runtime": "torch-distributed", "trainer_version": version, **options}
    with pytest.raises(UsageError, match=f"Trainer {version} cannot set .*{field}"):
        request_for("trainjob", options)


def test_an_existing_runtime_warns_of_its_short_grace():
    options = {"runtime": "torch-distributed", "trainer_version": "2.2"}
    assert "workers get 30s, not the 120s" in request_for("trainjob", options).warnings[0]
