"""The Kubeflow Trainer controller. It speaks the dialect of whichever TrainJob CRD is installed."""

import copy
import json

from . import trainer_rules as rules
from .admission import Webhook
from .api import (
    CLUSTER_RUNTIME,
    CONFIG_MAP,
    CRD,
    JOBSET,
    NAMESPACE,
    ROLE,
    ROLE_BINDING,
    RUNTIME,
    TRAINJOB,
    ApiError,
)
from .control import Controller
from .objects import child, condition, dig, is_owned, seconds_left, set_condition
from .trainer_build import OVERRIDE_FIELDS, build_jobset, stock_runtime

CRD_NAME = "trainjobs.trainer.kubeflow.org"
MANAGER = "trainer.kubeflow.org/trainjob-controller"
IN_USE = "trainer.kubeflow.org/resource-in-use"
SYSTEM, PUBLIC = "kubeflow-system", "kubeflow-trainer-public"


def dialect_of(crd):
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    fields = schema["properties"]["spec"]["properties"]
    return next(dialect for dialect, field in OVERRIDE_FIELDS.items() if field in fields)


def serves_schema(api, dialect):
    """The API server takes up changed CRDs in order, seconds later. The TrainJob's is the last."""
    probe = {
        "apiVersion": TRAINJOB.api_version,
        "kind": TRAINJOB.name,
        "metadata": {"name": "probe"},
        "spec": {"runtimeRef": {"name": "torch-distributed"}, OVERRIDE_FIELDS[dialect]: []},
    }
    try:
        api.request("POST", f"{TRAINJOB.path('default')}?dryRun=All&fieldValidation=Strict", probe)
    except ApiError as error:
        return error.code == 403  # past the schema, and refused for want of the runtime
    return True


class Trainer:
    def __init__(self, api, image, announcement):
        self._image, self._announcement = image, announcement
        crd = api.get(CRD, None, CRD_NAME)
        self.dialect = dialect_of(crd) if crd else None

    def webhooks(self):
        def check_trainjob(api, review):
            return rules.check_trainjob(self.dialect, api, review)

        suffix = "trainer.kubeflow.org"
        return [
            Webhook(f"defaulter.trainjob.{suffix}", TRAINJOB, rules.stamp_patches, mutating=True),
            Webhook(f"validator.trainjob.{suffix}", TRAINJOB, check_trainjob),
            Webhook(
                f"validator.trainingruntime.{suffix}",
                RUNTIME,
                rules.check_runtime,
                operations=("CREATE",),
            ),
            Webhook(
                f"validator.clustertrainingruntime.{suffix}", CLUSTER_RUNTIME, rules.check_runtime
            ),
        ]

    def start(self, api):
        Controller(api, CRD, self._install, name=CRD_NAME)
        Controller(api, TRAINJOB, self._reconcile).owns(JOBSET)
        for kind in (RUNTIME, CLUSTER_RUNTIME):

            def runtime_key(trainjob, kind=kind):
                ref = rules.runtime_ref(trainjob)
                return [ref[1:]] if ref[0] == kind else []

            Controller(api, kind, self._guard_runtime, sees_deletion=True).watch(
                TRAINJOB, runtime_key
            )

    def _install(self, api, crd):
        """Make what the manifests of this release would: the stock runtime and the version."""
        self.dialect = dialect_of(crd)
        if not serves_schema(api, self.dialect):
            return 0.2
        api.apply(stock_runtime(self.dialect, self._image))
        publish_version(api, self.dialect)
        self._announcement.write_text(self.dialect)
        return None

    def _guard_runtime(self, api, runtime):
        meta = runtime["metadata"]
        held = IN_USE in meta.get("finalizers", [])
        deleting = "deletionTimestamp" in meta
        this = (
            RUNTIME if "namespace" in meta else CLUSTER_RUNTIME,
            meta.get("namespace"),
            meta["name"],
        )
        used = self.dialect != "2.3" and any(
            rules.runtime_ref(job) == this for job in api.list(TRAINJOB, meta.get("namespace"))
        )
        if used and not held and not deleting:
            meta.setdefault("finalizers", []).append(IN_USE)
            api.update(runtime)
        elif held and not used and (deleting or self.dialect == "2.3"):
            meta["finalizers"].remove(IN_USE)
            api.update(runtime)

    def _reconcile(self, api, trainjob):
        meta, spec = trainjob["metadata"], trainjob["spec"]
        status = copy.deepcopy(trainjob.get("status", {}))
        failed = condition(status, "Failed")
        if spec.get("managedBy", MANAGER) != MANAGER:
            return None
        if self.dialect == "2.0" and (failed or condition(status, "Complete")):
            return None
        jobset = api.get(JOBSET, meta["namespace"], meta["name"])
        if failed and failed["reason"] == "DeadlineExceeded":
            return jobset and api.delete(jobset)
        if failed and not jobset:  # later releases run a job again once its JobSet is gone
            status["conditions"].remove(failed)

        suspend = bool(spec.get("suspend"))
        refusal = None
        if not jobset or (
            is_owned(jobset, trainjob) and (suspend or jobset["spec"].get("suspend"))
        ):
            try:
                jobset = api.apply(
                    build_jobset(self.dialect, trainjob, self._runtime(api, trainjob)), "trainer"
                )
            except ApiError as error:
                api.event(
                    trainjob,
                    "TrainJobResourcesCreationFailed",
                    f"TrainJob resources reconciliation failed: {error}",
                )
                refusal = error
        reason = "Suspended" if suspend else "Resumed"
        set_condition(status, "Suspended", suspend, reason, f"TrainJob is {reason.lower()}")
        self._copy_outcome(dig(jobset, "status", default={}), status)
        left = watch_deadline(trainjob, status)
        api.set_status(trainjob, status)
        if refusal:
            raise refusal
        return left

    def _copy_outcome(self, jobset_status, status):
        for theirs, ours in (("Completed", "Complete"), ("Failed", "Failed")):
            if ended := condition(jobset_status, theirs):
                set_condition(status, ours, True, ended["reason"], ended["message"])
        if self.dialect != "2.0" and "replicatedJobsStatus" in jobset_status:
            fields = ("name", "ready", "active", "succeeded", "failed", "suspended")
            status["jobsStatus"] = [
                {key: counts[key] for key in fields}
                for counts in jobset_status["replicatedJobsStatus"]
            ]

    def _runtime(self, api, trainjob):
        meta = trainjob["metadata"]
        snapshot_name = f"{meta['name']}-runtime-snapshot"
        if self.dialect == "2.3" and (
            snapshot := api.get(CONFIG_MAP, meta["namespace"], snapshot_name)
        ):
            return json.loads(snapshot["data"]["runtime"])
        kind, namespace, name = rules.runtime_ref(trainjob)
        runtime = api.request("GET", kind.path(namespace, name))
        if self.dialect == "2.3":
            runtime["metadata"].pop("managedFields", None)
            api.create(
                child(trainjob, CONFIG_MAP, snapshot_name, data={"runtime": json.dumps(runtime)})
            )
        return runtime


def watch_deadline(trainjob, status):
    """Fail a job that is past its deadline; otherwise return the seconds that it has left."""
    limit = trainjob["spec"].get("activeDeadlineSeconds")
    if not limit or any(condition(status, kind) for kind in ("Complete", "Failed", "Suspended")):
        return None
    resumed = [
        c["lastTransitionTime"] for c in status.get("conditions", []) if c["type"] == "Suspended"
    ]
    left = seconds_left(resumed[0] if resumed else trainjob["metadata"]["creationTimestamp"], limit)
    if left > 0:
        return left
    set_condition(
        status, "Failed", True, "DeadlineExceeded", "TrainJob exceeded its active deadline"
    )
    return None


def publish_version(api, dialect):
    def public(kind, **body):
        return {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "metadata": {"name": PUBLIC, "namespace": SYSTEM},
            **body,
        }

    if dialect != "2.3":
        if stale := api.get(CONFIG_MAP, SYSTEM, PUBLIC):
            api.delete(stale)
        return
    api.create({"apiVersion": "v1", "kind": NAMESPACE.name, "metadata": {"name": SYSTEM}})
    api.apply(public(CONFIG_MAP, data={"kubeflow_trainer_version": "v2.3.0"}))
    api.apply(
        public(
            ROLE,
            rules=[
                {
                    "apiGroups": [""],
                    "resources": ["configmaps"],
                    "resourceNames": [PUBLIC],
                    "verbs": ["get"],
                }
            ],
        )
    )
    api.apply(
        public(
            ROLE_BINDING,
            roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": PUBLIC},
            subjects=[{"kind": "Group", "name": "system:authenticated"}],
        )
    )
