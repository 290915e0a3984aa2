"""Runs recipes on the Kubernetes lab."""

import json
import re
from pathlib import Path

import yaml

import trainctl
from trainctl.testing import Harness, eventually
from trainctl.testing.harness import TARGET

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "kubernetes.md"
SCHEDULERS = ("job", "jobset", "trainjob", "pytorchjob")
BACKENDS = {"job": "k8s", "jobset": "k8s", "trainjob": "kubeflow", "pytorchjob": "kubeflow"}
TOPS = "trainjobs,pytorchjobs,jobsets,jobs"
KINDS = (
    "pods,jobs,jobsets,trainjobs,trainingruntimes,pytorchjobs,services,configmaps,secrets,"
    "computedomains,resourceclaimtemplates"
)


def await_reason(run, words):
    eventually(lambda: words in run.status().reason, f"the reason {words!r}")
    status = run.status()
    assert status.state == "pending"
    return status.reason


class KubernetesHarness(Harness):
    """`namespace` is the fixture `k8s_namespace`; a TrainJob's test also calls `k8s_trainer`.

    Further keywords are options, and `keys` are further keys of the target. With `storage`, output
    folders lie in `shared`, at the same path for the test and the pods. Unless `mounted`, the pods
    do not get `shared`, which is a host path.
    """

    def __init__(
        self,
        sandbox,
        namespace,
        *,
        scheduler="job",
        backend=None,
        keys=None,
        storage=True,
        mounted=True,
        **options,
    ):
        self.namespace = namespace
        shared = namespace.folder / "shared"
        shared.mkdir(parents=True)
        for folder in (namespace.folder, shared):
            folder.chmod(0o777)
        # The sandbox's KUBECONFIG names this file.
        (sandbox.root / "kubeconfig").write_text(namespace.lab.kubeconfig.read_text())
        keys = dict(keys or {})
        target = {
            "backend": backend or BACKENDS[scheduler],
            "image": namespace.lab.image,
            "mounts": {
                "shared": {"path": str(shared), "always": mounted},
                **keys.pop("mounts", {}),
            },
            **({"output_root": "shared"} if storage else {}),
            **keys,
            "options": {"scheduler": scheduler, "namespace": namespace.name, **options},
        }
        super().__init__(sandbox, target, shared)

    def configure(self, **options):
        """Change options for the runs submitted from now."""
        self.target["options"].update(options)
        self.sandbox.target(TARGET, self.target)

    def launch(self, **how):
        """Submit from this process, which spares the start of a client. Gives the `Run`."""
        return trainctl.submit(trainctl.plan(trainctl.load_recipe(), target=TARGET), **how)

    def act_as(self, rules):
        """From now on trainctl has only these RBAC rules, in the namespace."""
        space = self.namespace
        role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "rules": rules}
        space.create({**role, "metadata": {"name": "user"}})
        space.kubectl("create", "serviceaccount", "user")
        subject = f"--serviceaccount={space.name}:user"
        space.kubectl("create", "rolebinding", "user", "--role=user", subject)
        path = self.sandbox.root / "kubeconfig"
        config = yaml.safe_load(path.read_text())
        config["users"][0]["user"] = {"token": space.kubectl("create", "token", "user").strip()}
        path.write_text(yaml.safe_dump(config))

    def act_as_documented(self):
        text = re.search(r"```yaml\n(apiVersion: rbac.*?)```", MANUAL.read_text(), re.S)[1]
        self.act_as(yaml.safe_load(text)["rules"])

    def findings(self, code):
        """What `doctor` says, a line each. It must exit with `code`."""
        report = self.sandbox.cli("doctor", "-t", TARGET, "--json", code=code).stdout
        return [f"{f['level']} {f['name']}: {f['detail']}" for f in json.loads(report)["findings"]]

    def quota(self, name, hard):
        self.namespace.kubectl("create", "quota", name, f"--hard={hard}")
        eventually(lambda: self.namespace.get("quota", name)["status"], "the quota to count")

    def objects(self, kinds=KINDS):
        """What is in the namespace, less what every namespace has."""
        items = self.namespace.list(kinds)
        return [item for item in items if item["metadata"]["name"] != "kube-root-ca.crt"]

    def pods(self, run_id, node=None):
        """The run's pods, oldest first."""

        def is_wanted(pod):
            labels = pod["metadata"]["labels"]
            index = labels.get("batch.kubernetes.io/job-completion-index") or labels.get(
                "training.kubeflow.org/replica-index"
            )
            return run_id in pod["metadata"]["name"] and node in (None, int(index or -1))

        pods = filter(is_wanted, self.namespace.list("pods"))
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def running_pod(self, run_id, node):
        def running():
            return [p for p in self.pods(run_id, node) if p["status"]["phase"] == "Running"]

        return eventually(running, f"node {node}'s pod")[-1]

    def leftovers(self, run_id):
        """An ended job keeps its objects and logs, but no live pod. A deleted one keeps nothing."""
        items = [item for item in self.objects() if run_id in item["metadata"]["name"]]
        kept = any("trainctl/scheduler" in item["metadata"].get("labels", {}) for item in items)
        left = [
            f"{item['kind']} {item['metadata']['name']}"
            for item in items
            if not kept or item.get("status", {}).get("phase") in ("Pending", "Running")
        ]
        return left + super().leftovers(run_id)

    def stored_text(self, run_id):
        return json.dumps([item for item in self.objects() if item["kind"] != "Secret"]).encode()

    def preempt(self, run_id, node):
        """Evict the pod, as draining its node would."""
        name = self.running_pod(run_id, node)["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.namespace.name}/pods/{name}/eviction"
        self.namespace.lab.kubectl("create", "--raw", path, "--filename=-", stdin=eviction)

    def delay_leader(self, seconds):
        label = "batch.kubernetes.io/job-completion-index"
        if self.target["options"]["scheduler"] == "pytorchjob":
            label = "training.kubeflow.org/replica-index"
        field = {"fieldRef": {"fieldPath": f"metadata.labels['{label}']"}}
        late = {
            "command": ["bash", "-c", f'if [ "$NODE" = 0 ]; then sleep {seconds}; fi'],
            "env": [{"name": "NODE", "valueFrom": field}],
        }
        self.configure(init_containers=[late])

    def limit_memory(self, megabytes):
        self.configure(memory=f"{megabytes}Mi")
