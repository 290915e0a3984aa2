"""Installing the custom resources that the stand-ins serve."""

import json
import os
import sys
from pathlib import Path

from .layout import RUN, SELF, STANDINS, settings
from .system import kubectl, wait_for, write

DEFAULT_TRAINER = "2.3"
# Each Trainer version's folder of CRDs, and the field by which its TrainJob is recognised.
TRAINERS = {
    "2.0": ("trainer-v2.0.1", "podSpecOverrides"),
    "2.1": ("trainer-v2.1.0", "podTemplateOverrides"),
    "2.3": ("trainer-v2.3.0", "runtimePatches"),
}
TRAINER_KINDS = [
    "ClusterTrainingRuntime",
    "TrainingRuntime",
    "TrainJob",
]  # the stand-in follows the last
KUEUE_KINDS = [
    "Workload",
    "ClusterQueue",
    "ResourceFlavor",
    "WorkloadPriorityClass",
    "AdmissionCheck",
]
CLUSTER_WIDE = ["ClusterTrainingRuntime", *KUEUE_KINDS[1:]]
# Each with its folder among the upstream CRDs, if it has one.
OTHER_KINDS = [
    ("gke", "jobset.x-k8s.io", "JobSet", ["v1alpha2"]),
    ("gke", "kueue.x-k8s.io", "LocalQueue", ["v1beta2", "v1beta1"]),
    *((None, "kueue.x-k8s.io", kind, ["v1beta2"]) for kind in KUEUE_KINDS),
    (None, "scheduling.volcano.sh", "PodGroup", ["v1beta1"]),
    (None, "scheduling.run.ai", "PodGroup", ["v2alpha2"]),
    (None, "scheduling.x-k8s.io", "PodGroup", ["v1alpha1"]),
    ("gke", "resource.nvidia.com", "ComputeDomain", ["v1beta1"]),
    ("kubeflow/training-operator-v1.9.4", "kubeflow.org", "PyTorchJob", ["v1"]),
]


def crd_folder():
    """The upstream CRDs, or None where schemaless ones have to do."""
    folder = Path(os.environ.get("K8S_LAB_CRDS", SELF.parents[3] / "shared/crds"))
    if folder.is_dir():
        return folder
    if os.environ.get("CI") == "true":
        sys.exit(f"k8s-lab: CI=true needs the upstream CRDs in {folder} (or set K8S_LAB_CRDS)")
    return None


def without_descriptions(file):
    """They are most of a CRD, and the API server works through all of it at every change."""

    def bare(fields):
        return {k: v for k, v in fields.items() if k != "description" or not isinstance(v, str)}

    copy = RUN / "crds" / file.parent.name / f"{file.stem}.json"
    if not copy.exists():
        as_json = ["create", "--dry-run=client", "--validate=false", "-ojson", f"--filename={file}"]
        text = kubectl(*as_json)
        write(copy, json.loads(text, object_hook=bare))
    return copy


def crd_file(subfolder, group, kind, versions, spec_fields=()):
    plural = kind.lower() + ("es" if kind.endswith("s") else "s")
    if (more := settings()["crds"]) and (file := Path(more, f"{group}_{plural}.yaml")).exists():
        return without_descriptions(file)
    if subfolder and (folder := crd_folder()):
        return without_descriptions(folder / subfolder / f"{group}_{plural}.yaml")
    anything = {"x-kubernetes-preserve-unknown-fields": True}
    spec = {"type": "object", **anything, "properties": dict.fromkeys(spec_fields, anything)}
    schema = {"type": "object", **anything, "properties": {"spec": spec}}
    return write(
        RUN / "schemaless" / f"{plural}.{group}.json",
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{group}"},
            "spec": {
                "group": group,
                "names": {"kind": kind, "plural": plural},
                "scope": "Cluster" if kind in CLUSTER_WIDE else "Namespaced",
                "versions": [
                    {
                        "name": version,
                        "served": True,
                        "storage": version == versions[0],
                        "schema": {"openAPIV3Schema": schema},
                        "subresources": {"status": {}},
                    }
                    for version in versions
                ],
            },
        },
    )


def trainer_files(version):
    subfolder, field = TRAINERS[version]
    return [
        crd_file(f"kubeflow/{subfolder}", "trainer.kubeflow.org", kind, ["v1alpha1"], [field])
        for kind in TRAINER_KINDS
    ]


def send(verb, files):
    # Far cheaper for the server than `apply`, which merges the schemas field by field.
    kubectl(verb, "--validate=false", *(f"--filename={file}" for file in files))


def install():
    if not crd_folder():
        print("k8s-lab: no upstream CRDs; installing schemaless ones", file=sys.stderr)
    real = {
        f"{name}.x-k8s.io": Path(checkout) for name, checkout in settings()["controllers"].items()
    }
    files = [crd_file(*entry) for entry in OTHER_KINDS if entry[1] not in real]
    for checkout in real.values():
        files += map(without_descriptions, checkout.glob("config/components/crd/bases/*.yaml"))
    send("create", [*files, *trainer_files(DEFAULT_TRAINER)])
    wait_for("the stand-ins", (RUN / "running" / STANDINS).exists)
    wait_for_trainer(DEFAULT_TRAINER)


def serves_trainer(version):
    return (RUN / "trainer").read_text() == version  # written by the stand-in


def wait_for_trainer(version):
    wait_for(f"Trainer {version}", lambda: serves_trainer(version))


def switch_trainer(version):
    """Replace the Trainer CRDs. TrainJobs and runtimes go, as they may not fit the new ones."""
    if serves_trainer(version):
        return
    for kind in reversed(TRAINER_KINDS):
        kubectl(
            "delete",
            f"{kind.lower()}s.trainer.kubeflow.org",
            "--all",
            "--all-namespaces",
            "--timeout=120s",
        )
    send("replace", trainer_files(version))
    wait_for_trainer(version)
