"""Fixtures for tests that use the running Kubernetes lab. They never start it.

In a conftest.py: `from lab.k8s_fixtures import *`. See k8s/README.md.
"""

import fcntl
import json
import os
import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager

import pytest

from lab.k8s import layout
from lab.k8s.addons import DEFAULT_TRAINER
from lab.k8s.controllers import cluster_queue, kueue_object

__all__ = ["k8s_faults", "k8s_hardware", "k8s_lab", "k8s_locks", "k8s_namespace", "k8s_trainer"]


class KubectlError(Exception):
    """kubectl failed. The text is what it wrote to stderr."""


def eventually(check, seconds=120):
    """Call `check` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        if time.monotonic() > deadline:
            pytest.fail(f"still {result!r} after {seconds} s")
        time.sleep(0.4)
    return result


class Lab:
    kubeconfig = layout.KUBECONFIG
    image = layout.WORKLOAD_IMAGE
    shared = layout.SHARED
    buckets = layout.SHARED / "buckets"
    program = layout.SELF

    def __init__(self):
        self.nodes = [layout.node_name(index) for index in range(layout.settings()["nodes"])]

    def kubectl(self, *arguments, stdin=None):
        """Run kubectl as the administrator and return its output. Non-text `stdin` goes as JSON."""
        if stdin is not None and not isinstance(stdin, str):
            stdin = json.dumps(stdin)
        env = {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(layout.RUN / "kubectl-cache"),
        }
        command = [layout.TOOLS / "bin/kubectl", *map(str, arguments)]
        done = subprocess.run(
            command, input=stdin or "", capture_output=True, text=True, env=env, timeout=200
        )
        if done.returncode:
            raise KubectlError(done.stderr)
        return done.stdout

    def run(self, *arguments):
        """Run a `k8s-lab` command, such as `tag` or `exec`, and return its output."""
        done = subprocess.run(
            [self.program, *map(str, arguments)], capture_output=True, text=True, timeout=280
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


class Namespace:
    def __init__(self, lab):
        self.lab = lab
        self.name = f"test-{secrets.token_hex(4)}"
        self.folder = lab.shared / self.name  # what `claim` mounts
        self._outside = []  # its objects that belong to no namespace

    def kubectl(self, *arguments, stdin=None):
        return self.lab.kubectl("--namespace", self.name, *arguments, stdin=stdin)

    def create(self, *manifests):
        """Create objects in order, with strict field validation."""
        self.kubectl("create", "--filename=-", stdin="".join(map(json.dumps, manifests)))

    def get(self, kind, name):
        """The object, or None."""
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-ojson") or "null")

    def list(self, kind, labels=""):
        return json.loads(self.kubectl("get", kind, f"--selector={labels}", "-ojson"))["items"]

    def claim(self, name="shared", source=None):
        """Make a bound ReadWriteMany claim, on `self.folder` unless given a volume source."""
        self.folder.mkdir(exist_ok=True)
        self.folder.chmod(0o777)
        volume, size = f"{self.name}-{name}", {"storage": "100Gi"}
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        source = source or {"hostPath": {"path": str(self.folder)}}
        self._outside.append(f"persistentvolume/{volume}")
        self.create(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": volume},
                "spec": {**common, **source, "capacity": size},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": name},
                "spec": {**common, "volumeName": volume, "resources": {"requests": size}},
            },
        )
        eventually(lambda: self.get("pvc", name)["status"]["phase"] == "Bound")
        return name

    def queue(self, name="gpus", quotas=None, checked_by=None):
        """Make a LocalQueue. With `quotas` it gets a ClusterQueue, in which `urgent` preempts."""
        own = f"{self.name}-{name}"
        spec = {"preemption": {"withinClusterQueue": "LowerPriority"}}
        if checked_by:
            spec["admissionChecksStrategy"] = {"admissionChecks": [{"name": own}]}
            self._outside.append(f"admissioncheck/{own}")
            self.create(kueue_object("AdmissionCheck", own, controllerName=checked_by))
        if quotas:
            self._outside.append(f"clusterqueue/{own}")
            self.create(cluster_queue(own, quotas, **spec))
        self.create(kueue_object("LocalQueue", name, clusterQueue=own if quotas else "all"))
        return name

    def hide_starts(self):
        """Refuse the kubelets' word that a container runs, so that a pod's status lags for good."""
        silent = "!object.?status.?containerStatuses.orValue([]).exists(c, has(c.state.running))"
        self._require(silent, ["CREATE", "UPDATE"])

    def refuse_new_pods(self):
        self._require("object.metadata.name == ''", ["CREATE"])

    def _require(self, expression, operations):
        common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": self.name}}
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": operations}
        policy = {
            "matchConstraints": {"resourceRules": [{**rule, "resources": ["pods", "pods/status"]}]},
            "validations": [
                {"expression": expression},
                {"expression": "object.metadata.name != 'x'"},
            ],
        }
        here = {"matchLabels": {"kubernetes.io/metadata.name": self.name}}
        binding = {
            "policyName": self.name,
            "validationActions": ["Deny"],
            "matchResources": {"namespaceSelector": here},
        }
        kind = "ValidatingAdmissionPolicy"
        self._outside += [f"{kind}/{self.name}", f"{kind}Binding/{self.name}"]
        self.create(
            {**common, "kind": kind, "spec": policy},
            {**common, "kind": f"{kind}Binding", "spec": binding},
        )

        def refuses_x():
            try:
                self.kubectl("run", "x", "--image=x", "--dry-run=server")
            except KubectlError as error:
                return "denied request" in str(error)

        eventually(refuses_x)  # a policy takes effect a moment after it is made

    def delete(self):
        """Start the deletion. It takes the cluster a while, so the pods are stopped first."""
        self.lab.kubectl(
            "delete", f"namespace/{self.name}", *self._outside, "--wait=false", "--ignore-not-found"
        )
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")


class Hardware:
    """Changes to the nodes, which are undone when the test ends."""

    def __init__(self, lab):
        self._lab, self._changed = lab, {}

    def set(self, nodes=None, labels=None, devices=None, taints=None):
        """Give nodes (all, by default) labels, device counts and taints."""
        labels, devices = labels or {}, {key: str(count) for key, count in (devices or {}).items()}
        for node in nodes or self._lab.nodes:
            old_labels, old_devices = self._changed.setdefault(node, ({}, {}))
            old_labels.update(dict.fromkeys(labels))
            old_devices.update(dict.fromkeys(devices))
            self._patch(node, labels, devices, {} if taints is None else {"taints": taints})

    def restore(self):
        for node, (labels, devices) in self._changed.items():
            self._patch(node, labels, devices, {"taints": None})

    def _patch(self, node, labels, devices, spec):
        patch = ["patch", "node", node, "--type=merge", "--patch"]
        self._lab.kubectl(*patch, json.dumps({"metadata": {"labels": labels}, "spec": spec}))
        if devices:  # the kubelet would copy capacity to allocatable, but only seconds later
            status = {"status": {"capacity": devices, "allocatable": devices}}
            self._lab.kubectl(*patch, json.dumps(status), "--subresource=status")


class Faults:
    def __init__(self, lab):
        self._lab, self._crashed = lab, set()

    def crash(self, node):
        self._crashed.add(node)
        self._lab.run("crash", node)

    def revive(self, node):
        self._lab.run("revive", node)
        self._crashed.discard(node)

    def restore(self):
        for node in sorted(self._crashed):
            self.revive(node)


@contextmanager
def locked(name, exclusive):
    """A lock between test processes. The queue file stops sharers from starving the others."""
    with open(layout.RUN / f"{name}.lock", "w") as lock:
        with open(layout.RUN / f"{name}.queue", "w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


@pytest.fixture(scope="session")
def k8s_lab():
    if not (layout.running_pid() and (layout.RUN / "ready").exists()):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("the Kubernetes lab is not up; run `tests/lab/k8s-lab install`, then `up`")
    return Lab()


@pytest.fixture
def k8s_locks(request, k8s_lab):
    """Take what a test's fixtures need in one order, so that two tests cannot deadlock."""
    with ExitStack() as held:
        held.enter_context(locked("cluster", exclusive="k8s_faults" in request.fixturenames))
        if "k8s_hardware" in request.fixturenames:
            held.enter_context(locked("hardware", exclusive=True))
        yield held


@pytest.fixture
def k8s_namespace(k8s_lab, k8s_locks):
    namespace = Namespace(k8s_lab)
    k8s_lab.kubectl("create", "namespace", namespace.name)
    eventually(lambda: namespace.get("serviceaccount", "default"))
    yield namespace
    namespace.delete()


@pytest.fixture
def k8s_hardware(k8s_lab, k8s_locks):
    """The nodes' labels, devices and taints, for this test alone."""
    hardware = Hardware(k8s_lab)
    yield hardware
    hardware.restore()


@pytest.fixture
def k8s_faults(k8s_lab, k8s_locks):
    """The whole cluster for this test alone. Crashed nodes are revived when it ends."""
    faults = Faults(k8s_lab)
    yield faults
    faults.restore()


@pytest.fixture
def k8s_trainer(k8s_lab, k8s_locks):
    """Call it once, before making a TrainJob, to hold a Trainer version until the test ends."""
    held = []

    def use(version=DEFAULT_TRAINER):
        assert not held, "a test holds one Trainer version"
        held.append(version)
        k8s_locks.enter_context(locked("trainer", exclusive=version != DEFAULT_TRAINER))
        if version != DEFAULT_TRAINER:
            k8s_locks.callback(k8s_lab.run, "trainer", DEFAULT_TRAINER)
        if (layout.RUN / "trainer").read_text() != version:
            k8s_lab.run("trainer", version)

    return use
