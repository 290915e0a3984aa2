"""Kueue's configuration and first queue, and the real controllers that a contributor supplies."""

import base64
import json
import shutil
import subprocess
import sys
from pathlib import Path

from .layout import CLUSTER_ENV, CONTROL_IP, KUBECONFIG, RUN, STANDINS, settings
from .system import kubectl, run, spawn, wait_for, write

NAMES = ("jobset", "kueue")
PORTS = {"jobset": 9444, "kueue": 9445}
HOOKED = {
    "jobset": ("jobsets",),
    "kueue": ("jobs", "jobsets", "trainjobs", "pytorchjobs", "pods", "workloads", "clusterqueues"),
}
MAPPED = ["compute-domain-default-channel.nvidia.com", "mrdma.google.com"]
COUNTED = ["cpu", "memory", "nvidia.com/gpu", "hugepages-2Mi", *MAPPED]
CERTIFICATES = RUN / "certificates"


def chosen(args):
    found = {name: checkout for name in NAMES if (checkout := getattr(args, name))}
    for checkout in found.values():
        if not Path(checkout, "bin/manager").is_file():
            sys.exit(f"k8s-lab: {checkout} has no bin/manager; build the controller there first")
    return found


def configuration(name):
    common = {
        "kind": "Configuration",
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "webhook": {"port": PORTS[name], "certDir": str(CERTIFICATES)},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "0"},
    }
    if name == "jobset":
        return {"apiVersion": "config.jobset.x-k8s.io/v1alpha1", **common}
    unmanaged = {"key": "lab.invalid/without-kueue", "operator": "DoesNotExist"}
    system = {"key": "kubernetes.io/metadata.name", "operator": "NotIn"}
    frameworks = ["batch/job", "jobset.x-k8s.io/jobset", "trainer.kubeflow.org/trainjob", "pod"]
    mappings = [{"name": each, "deviceClassNames": [each]} for each in MAPPED]
    return {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        **common,
        "featureGates": {"VisibilityOnDemand": False},
        "managedJobsNamespaceSelector": {
            "matchExpressions": [unmanaged, {**system, "values": ["kube-system", "kueue-system"]}]
        },
        "integrations": {"frameworks": [*frameworks, "kubeflow.org/pytorchjob"]},
        "resources": {"deviceClassMappings": mappings},
    }


def start():
    """Inside the cluster. Each waits for its CRDs, which come from outside."""
    if not (real := settings()["controllers"]):
        return
    CERTIFICATES.mkdir()
    for ending in ("crt", "key"):
        shutil.copy(RUN / f"api.{ending}", CERTIFICATES / f"tls.{ending}")
    # Kueue looks for a certificate at a fixed place in /etc, which must not be the host's.
    run("cp", "-a", "/etc", RUN / "etc")
    shutil.copytree(CERTIFICATES, RUN / "etc/kueue/metrics/certs")
    for name, checkout in real.items():
        file = write(RUN / f"{name}.json", configuration(name))
        script = (
            'mount --no-mtab --bind etc /etc; until [ -e crds/made ]; do sleep 0.2; done; exec "$@"'
        )
        program = [f"{checkout}/bin/manager", f"--config={file}", f"--kubeconfig={STANDINS}.conf"]
        spawn(name, "unshare", "--mount", "bash", "-c", script, name, *program)


def install():
    """From the host, once the CRDs are there."""
    write(RUN / "crds/made", "")
    for name, checkout in settings()["controllers"].items():
        file = Path(checkout, "config/components/webhook/manifests.yaml")
        text = kubectl("create", "--dry-run=client", "-ojson", f"--filename={file}")
        for each in text.replace("}\n{", "}\0{").split("\0"):
            kubectl("create", "--filename=-", input=json.dumps(webhooks(name, json.loads(each))))
    objects = {"apiVersion": "v1", "kind": "List", "items": list(kueue_objects())}
    apply = ["kubectl", f"--kubeconfig={KUBECONFIG}", "apply", "--filename=-"]
    options = {
        "input": json.dumps(objects),
        "text": True,
        "capture_output": True,
        "env": CLUSTER_ENV,
    }
    wait_for("Kueue", lambda: subprocess.run(apply, **options).returncode == 0)


def webhooks(name, item):
    """Its own, for the kinds that the lab has, and called by address instead of by Service."""
    authority = base64.b64encode((RUN / "ca.crt").read_bytes()).decode()
    kept = [hook for hook in item["webhooks"] if hook["rules"][0]["resources"][0] in HOOKED[name]]
    for hook in kept:
        url = f"https://{CONTROL_IP}:{PORTS[name]}{hook['clientConfig']['service']['path']}"
        hook["clientConfig"] = {"url": url, "caBundle": authority}
    return {**item, "metadata": {"name": name}, "webhooks": kept}


def kueue_objects():
    yield {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kueue-system"}}
    yield {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "kueue-manager-config", "namespace": "kueue-system"},
        "data": {"controller_manager_config.yaml": json.dumps(configuration("kueue"))},
    }
    yield kueue_object("ResourceFlavor", "any")
    yield {**kueue_object("WorkloadPriorityClass", "urgent"), "value": 100}
    yield cluster_queue("all", dict.fromkeys(COUNTED, "1024Ti"))


def kueue_object(kind, name, **spec):
    body = {"spec": spec} if spec else {}
    return {
        "apiVersion": "kueue.x-k8s.io/v1beta2",
        "kind": kind,
        "metadata": {"name": name},
        **body,
    }


def cluster_queue(name, quotas, **spec):
    resources = [{"name": each, "nominalQuota": quota} for each, quota in quotas.items()]
    group = {"coveredResources": list(quotas), "flavors": [{"name": "any", "resources": resources}]}
    return kueue_object("ClusterQueue", name, namespaceSelector={}, resourceGroups=[group], **spec)
