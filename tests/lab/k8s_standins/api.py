"""A small Kubernetes client over plain dictionaries."""

import http.client
import json
import ssl
import threading
from contextlib import closing, suppress
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

from .objects import now


class Kind(NamedTuple):
    api_version: str
    name: str

    @property
    def plural(self):
        return self.name.lower() + ("es" if self.name.endswith("s") else "s")

    def path(self, namespace=None, name=None):
        root = "apis" if "/" in self.api_version else "api"
        scope = f"namespaces/{namespace}" if namespace else None
        return "/" + "/".join(filter(None, [root, self.api_version, scope, self.plural, name]))


POD = Kind("v1", "Pod")
NODE = Kind("v1", "Node")
SERVICE = Kind("v1", "Service")
EVENT = Kind("v1", "Event")
NAMESPACE = Kind("v1", "Namespace")
CONFIG_MAP = Kind("v1", "ConfigMap")
VOLUME = Kind("v1", "PersistentVolume")
VOLUME_CLAIM = Kind("v1", "PersistentVolumeClaim")
JOB = Kind("batch/v1", "Job")
ROLE = Kind("rbac.authorization.k8s.io/v1", "Role")
ROLE_BINDING = Kind("rbac.authorization.k8s.io/v1", "RoleBinding")
CRD = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition")
DEVICE_CLAIM = Kind("resource.k8s.io/v1", "ResourceClaim")
DEVICE_TEMPLATE = Kind("resource.k8s.io/v1", "ResourceClaimTemplate")
JOBSET = Kind("jobset.x-k8s.io/v1alpha2", "JobSet")
TRAINJOB = Kind("trainer.kubeflow.org/v1alpha1", "TrainJob")
RUNTIME = Kind("trainer.kubeflow.org/v1alpha1", "TrainingRuntime")
CLUSTER_RUNTIME = Kind("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime")
PYTORCHJOB = Kind("kubeflow.org/v1", "PyTorchJob")
LOCAL_QUEUE = Kind("kueue.x-k8s.io/v1beta2", "LocalQueue")
CLUSTER_QUEUE = Kind("kueue.x-k8s.io/v1beta2", "ClusterQueue")
WORKLOAD = Kind("kueue.x-k8s.io/v1beta2", "Workload")
PRIORITY = Kind("kueue.x-k8s.io/v1beta2", "WorkloadPriorityClass")
ADMISSION_CHECK = Kind("kueue.x-k8s.io/v1beta2", "AdmissionCheck")
COMPUTE_DOMAIN = Kind("resource.nvidia.com/v1beta1", "ComputeDomain")


class ApiError(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code


def path_of(item):
    meta = item["metadata"]
    return Kind(item["apiVersion"], item["kind"]).path(meta.get("namespace"), meta["name"])


class Api:
    def __init__(self, kubeconfig):
        config = json.loads(kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self._address = urlsplit(cluster["server"]).netloc
        self._tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
        self._headers = {"Authorization": f"Bearer {config['users'][0]['user']['token']}"}
        self._local = threading.local()

    def _connect(self, timeout):
        return http.client.HTTPSConnection(self._address, context=self._tls, timeout=timeout)

    def request(self, method, path, body=None, content_type="application/json"):
        data = None if body is None else json.dumps(body).encode()
        headers = {**self._headers, "Content-Type": content_type}
        if not hasattr(self._local, "connection"):
            self._local.connection = self._connect(60)
        connection = self._local.connection
        for last_try in (False, True):  # the server closes connections that sit idle
            try:
                connection.request(method, path, data, headers)
                response = connection.getresponse()
                text = response.read().decode()
                break
            except (OSError, http.client.HTTPException):
                connection.close()
                if last_try:
                    raise
        if response.status >= 400:
            with suppress(ValueError, KeyError):
                text = json.loads(text)["message"]
            raise ApiError(response.status, text)
        return json.loads(text) if text.startswith("{") else text

    def _unless(self, code, *request):
        try:
            return self.request(*request)
        except ApiError as error:
            if error.code != code:
                raise
            return None

    def get(self, kind, namespace, name):
        return self._unless(404, "GET", kind.path(namespace, name))

    def list(self, kind, namespace=None, labels=""):
        found = self._unless(
            404, "GET", f"{kind.path(namespace)}?{urlencode({'labelSelector': labels})}"
        )
        items = found["items"] if found else []
        return [{"apiVersion": kind.api_version, "kind": kind.name, **item} for item in items]

    def version(self, kind):
        """Where to start a watch. With the lab's etcd, the server refuses one that has no start."""
        return self.request("GET", f"{kind.path()}?limit=1")["metadata"]["resourceVersion"]

    def create(self, item):
        """Create an object; None if its name is taken."""
        return self._unless(409, "POST", path_of(item).rpartition("/")[0], item)

    def apply(self, item, manager="stand-ins"):
        path = f"{path_of(item)}?fieldManager={manager}&force=true"
        return self.request("PATCH", path, item, "application/apply-patch+yaml")

    def patch(self, item, change, subresource=""):
        return self.request(
            "PATCH", path_of(item) + subresource, change, "application/merge-patch+json"
        )

    def update(self, item):
        return self.request("PUT", path_of(item), item)

    def set_status(self, item, status):
        """Write a status that differs. Raises a conflict if the object has changed meanwhile."""
        if status != item.get("status", {}):
            item.update(self.request("PUT", f"{path_of(item)}/status", {**item, "status": status}))

    def delete(self, item, propagation="Background"):
        if "deletionTimestamp" not in item["metadata"]:
            options = {
                "propagationPolicy": propagation,
                "preconditions": {"uid": item["metadata"]["uid"]},
            }
            self._unless(404, "DELETE", path_of(item), options)

    def event(self, item, reason, message, severity="Warning"):
        """Record an event, once for each object and reason."""
        meta = item["metadata"]
        about = {key: meta[key] for key in ("name", "namespace", "uid")}
        with suppress(ApiError):  # events are best effort, as in a namespace that is being deleted
            self.create(
                {
                    "apiVersion": "v1",
                    "kind": "Event",
                    "metadata": {
                        "name": f"{meta['uid']}.{reason.lower()}",
                        "namespace": meta["namespace"],
                    },
                    "involvedObject": {
                        "apiVersion": item["apiVersion"],
                        "kind": item["kind"],
                        **about,
                    },
                    "type": severity,
                    "reason": reason,
                    "message": message[:1024],
                    "count": 1,
                    "firstTimestamp": now(),
                    "lastTimestamp": now(),
                }
            )

    def watch(self, kind, version, **selectors):
        """Yield (event type, object) until the server ends the watch."""
        query = urlencode(
            {
                "watch": "true",
                "allowWatchBookmarks": "true",
                "timeoutSeconds": 600,
                "resourceVersion": version,
                **selectors,
            }
        )
        with closing(self._connect(660)) as connection:
            connection.request("GET", f"{kind.path()}?{query}", headers=self._headers)
            response = connection.getresponse()
            if response.status != 200:
                raise ApiError(response.status, response.read().decode())
            for line in response:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(event["object"]["code"], event["object"]["message"])
                yield event["type"], event["object"]
