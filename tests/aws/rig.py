"""A pretend Trainium node: device files, kernel settings and the Neuron stand-ins."""

import json
import shutil
from pathlib import Path

import yaml

import trainctl

STANDINS = Path(__file__).with_name("standins")
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class Rig:
    """`shared` is a folder that the test and every node see at the same path."""

    def __init__(self, shared: Path):
        self.shared = shared
        self.root = shared / "root"
        self.tools = shutil.copytree(STANDINS, shared / "tools")
        self.settings = self.root / "proc/sys/net/ipv4"
        for folder in (self.root / "dev/infiniband", self.settings):
            folder.mkdir(parents=True)
        for number in range(16):
            (self.root / f"dev/neuron{number}").touch()
            (self.root / f"dev/infiniband/uverbs{number}").touch()
        (self.settings / "ip_local_port_range").write_text("32768\t60999\n")
        (self.settings / "ip_local_reserved_ports").write_text("\n")
        self.stand_in("lctl", "exit 2")  # Also hides a real one.
        self.recorder = ["python3", "-S", str(self.tools / "recorder.py")]
        self.env = {
            "SHARED": str(shared),
            "TRAINCTL_DEVICE_ROOT": str(self.root),
            "PATH": {"prepend": str(self.tools)},
            "PYTHONPATH": {"append": str(self.tools)},
        }

    def stand_in(self, name, script):
        (self.tools / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.tools / name).chmod(0o755)

    def records(self, phase):
        """What the recorder's workers saw in `extract` or `train`, oldest first."""
        paths = sorted(self.shared.glob("record-*.json"))
        records = [json.loads(path.read_text()) for path in paths]
        return [record for record in records if record["phase"] == phase]

    def compiled(self):
        """The name of a graph for each time it was compiled."""
        history = self.shared / "compiled"
        return sorted(history.read_text().split()) if history.exists() else []


ORCHESTRATOR = """\
import os, re, sys
import neuronx_distributed_training

name = sys.argv[1].removeprefix("--config-name=")
config = open(f"{os.path.dirname(__file__)}/conf/{name}.yaml").read()
for variable, path in re.findall(r"oc\\.env:(\\w+)}(\\S*)", config):
    assert os.path.exists(os.environ[variable] + path) or not path, variable + path
import recorder
"""


def nxdt_example(sandbox, rig):
    """Copy the example into the project, and give the flags that point it at a stand-in NxDT.

    That checks the variables and paths that the Hydra config names, and then is the recorder.
    """
    shutil.copytree(EXAMPLES / "nxdt-llama3-8b", sandbox.project, dirs_exist_ok=True)
    repository = sandbox.root / "nxdt"
    files = {
        "examples/training_orchestrator.py": ORCHESTRATOR,
        "src/neuronx_distributed_training/__init__.py": "",
    }
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    for command in (["init", "-b", "stable"], ["add", "."], ["commit", "-m", "Stand in for NxDT"]):
        sandbox.git(*command, folder=repository)
    (rig.tools / "neuronx_distributed_training.py").write_text("exit('the older one of the image')")
    (rig.shared / "data/llama3-tokenized-8k").mkdir(parents=True)
    return [
        f"--set=code.git={repository.as_uri()}",
        "--set=code.ref=stable",
        f"--mount=data={rig.shared}/data",
    ]


def planned(backend="aws_trn", options=None, target=None, **keys):
    """An offline plan. Warnings that have nothing to do with AWS are avoided."""
    recipe = {"run": ["python3", "train.py"], "code": "none", "nodes": 2, **keys}
    options = dict(options or {})
    if backend == "slurm" or options.get("scheduler") == "slurm":
        options.setdefault("workdir", "/fsx/work")
    elif backend != "local":
        recipe.setdefault("image", "registry.example/train:1")
        options.setdefault("workdir_claim", "work")
    return trainctl.plan(
        trainctl.Recipe(recipe), backend=backend, target=target, options=options, offline=True
    )


def variables(plan):
    return {item.name: item.value for item in plan.env if item.mode != "unset"}


def manifests(plan):
    return [item for item in yaml.safe_load_all(trainctl.render(plan)) if item]


def pod_specs(value):
    """The spec of each pod template in some manifests that has the job's container."""
    if isinstance(value, dict):
        if any("resources" in container for container in value.get("containers", ())):
            return [value]
        value = list(value.values())
    return [spec for item in value for spec in pod_specs(item)] if isinstance(value, list) else []


def node_tests(pod):
    """The required and the preferred values of node labels."""
    affinity = pod["affinity"]["nodeAffinity"]
    (required,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    preferred = affinity.get("preferredDuringSchedulingIgnoredDuringExecution", [])
    return (
        {test["key"]: test["values"] for test in required["matchExpressions"]},
        {
            test["key"]: test["values"]
            for term in preferred
            for test in term["preference"]["matchExpressions"]
        },
    )
