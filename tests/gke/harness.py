"""The Kubernetes lab, dressed as a GKE cluster of one machine."""

import shutil
from pathlib import Path

from gke.facts import MACHINES, MEGA, RXDM
from k8s.harness import KubernetesHarness


class GkeHarness(KubernetesHarness):
    """Two nodes get the machine's label, GPUs and taint. The output folder is in a bucket.

    `standins/` holds what stands for the vendor's programs, and `without` leaves some out.
    """

    def __init__(self, sandbox, namespace, hardware, machine, without=(), **options):
        facts, lab = MACHINES[machine], namespace.lab
        taints = [{"key": "kubernetes.io/arch", "value": "arm64", "effect": "NoSchedule"}]
        hardware.set(
            lab.nodes[-2:],
            labels={"cloud.google.com/gke-accelerator": facts.accelerator},
            devices={"nvidia.com/gpu": facts.gpus},
            taints=taints if facts.nvl72 else None,
        )
        queue = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "LocalQueue"}
        namespace.create({**queue, "metadata": {"name": "gpus"}, "spec": {"clusterQueue": "all"}})

        shared = namespace.folder / "shared"
        self.bucket = lab.buckets / namespace.name
        keys = {
            "mounts": {"runs": {"bucket": namespace.name}},
            "output_root": "runs",
            "env": {"PATH": {"prepend": f"{shared}/bin"}, "TRAINCTL_DEVICE_ROOT": str(shared)},
        }
        # A kubelet keeps its own architecture in its node's label.
        patch = {"affinity": None, "initContainers": [], "volumes": []}
        vendors = [
            ("nccl-plugin-installer", facts.installer, "scripts"),
            ("tcpxo-daemon", machine == MEGA and RXDM, "fts"),
        ]
        for container, image, folder in vendors:
            if image:
                lab.run("tag", image)
                mounts = [{"name": folder, "mountPath": f"/{folder}"}]
                patch["initContainers"].append({"name": container, "volumeMounts": mounts})
                patch["volumes"].append(
                    {"name": folder, "hostPath": {"path": f"{shared}/{folder}"}}
                )
        patch = {key: value for key, value in patch.items() if value != []}
        options = {"scheduler": "jobset", "queue": "gpus", "pod_patch": {"spec": patch}, **options}
        super().__init__(
            sandbox, namespace, backend="gke_a4x", keys=keys, machine=machine, **options
        )

        stand_ins = Path(__file__).with_name("standins")
        ignored = shutil.ignore_patterns(*without)
        shutil.copytree(stand_ins, shared, symlinks=True, ignore=ignored, dirs_exist_ok=True)
        (shared / "dev/infiniband").mkdir(parents=True)
        for number in range(8):
            (shared / f"dev/nvidia{number}").touch()
            (shared / f"dev/infiniband/uverbs{number}").touch()

    def output(self, status):
        """A run's output folder, as this machine sees it."""
        return self.bucket / status["output_dir"].removeprefix("/mnt/runs/")

    def calls(self, node):
        return (self.shared / f"calls-node{node}").read_text()
