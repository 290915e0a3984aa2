"""The pods and Services that the training operator makes for a PyTorchJob."""

import copy

from .api import POD, SERVICE
from .objects import child, dig, labels, named

PREFIX = "training.kubeflow.org/"
PORT_NAME = "pytorchjob-port"


def roles_of(job):
    """The replica specs, Master first, with the defaults that the operator never stores."""
    roles = copy.deepcopy(dict(sorted(job["spec"]["pytorchReplicaSpecs"].items())))
    for replica in roles.values():
        replica.setdefault("replicas", 1)
        replica.setdefault("restartPolicy", "OnFailure")
        ports = main_container(replica).setdefault("ports", [])
        if not named(ports, PORT_NAME):
            ports.append({"name": PORT_NAME, "containerPort": 23456})
    return roles


def main_container(replica):
    return named(replica["template"]["spec"]["containers"], "pytorch")


def port_of(replica):
    return named(main_container(replica)["ports"], PORT_NAME)["containerPort"]


def replica_name(job, role, index):
    return f"{job['metadata']['name']}-{role.lower()}-{index}"


def selector(job, role, index):
    marks = {
        "job-name": job["metadata"]["name"],
        "operator-name": "pytorchjob-controller",
        "replica-type": role.lower(),
        "replica-index": str(index),
    }
    return {PREFIX + key: value for key, value in marks.items()}


def make_service(job, roles, role, index):
    ports = [
        {"port": port["containerPort"], "name": port.get("name", "")}
        for port in main_container(roles[role])["ports"]
    ]
    spec = {"clusterIP": "None", "selector": selector(job, role, index), "ports": ports}
    return child(
        job, SERVICE, replica_name(job, role, index), {"labels": spec["selector"]}, spec=spec
    )


def make_pod(job, roles, role, index):
    template = copy.deepcopy(roles[role]["template"])
    pod = child(
        job, POD, replica_name(job, role, index), template.get("metadata"), spec=template["spec"]
    )
    labels(pod).update(selector(job, role, index))
    if index == 0 and role == next(iter(roles)):
        labels(pod)[f"{PREFIX}job-role"] = "master"
    policy = roles[role]["restartPolicy"]
    pod["spec"]["restartPolicy"] = "Never" if policy == "ExitCode" else policy
    variables = environment(job, roles, index + (role == "Worker"))
    for container in pod["spec"]["containers"]:
        container.setdefault("env", []).extend(
            {"name": name, "value": str(value)}
            for name, value in variables.items()
            if value is not None
        )
    if role == "Worker" and "Master" in roles:
        pod["spec"].setdefault("initContainers", []).append(
            wait_for_master(replica_name(job, "Master", 0))
        )
    return pod


def wait_for_master(address):
    # The operator uses nslookup, which the lab's image lacks.
    script = f"for i in $(seq 100); do getent hosts {address} && exit 0; sleep 2; done; exit 1"
    resources = {
        "requests": {"cpu": "50m", "memory": "10Mi"},
        "limits": {"cpu": "100m", "memory": "20Mi"},
    }
    return {
        "name": "init-pytorch",
        "image": "alpine:3.10",
        "command": ["sh", "-c", script],
        "resources": resources,
    }


def environment(job, roles, rank):
    spec, elastic = job["spec"], job["spec"].get("elasticPolicy")
    pods = sum(replica["replicas"] for replica in roles.values())
    processes = str(dig(elastic, "nProcPerNode", default=spec.get("nprocPerNode", "auto")))
    variables = {"PYTHONUNBUFFERED": 1}
    if "Master" in roles:
        port, address = port_of(roles["Master"]), replica_name(job, "Master", 0)
        world = pods * (int(processes) if processes.isdigit() else 1)
        variables.update(
            MASTER_PORT=port,
            PET_MASTER_PORT=port,
            MASTER_ADDR=address,
            PET_MASTER_ADDR=address,
            WORLD_SIZE=world,
            RANK=rank,
            PET_NODE_RANK=rank,
        )
    variables.update(PET_NPROC_PER_NODE=processes, PET_NNODES=pods)
    if elastic is None:
        return variables
    host = elastic.get("rdzvHost", replica_name(job, "Worker", 0))
    least = elastic.get("minReplicas", elastic.get("maxReplicas", roles["Worker"]["replicas"]))
    return {
        **variables,
        "PET_RDZV_ENDPOINT": f"{host}:{elastic.get('rdzvPort', port_of(roles['Worker']))}",
        "PET_RDZV_BACKEND": elastic.get("rdzvBackend", "c10d"),
        "PET_NNODES": f"{least}:{elastic.get('maxReplicas', least)}",
        "PET_MAX_RESTARTS": elastic.get("maxRestarts"),
        "PET_RDZV_ID": elastic.get("rdzvId"),
        "PET_RDZV_CONF": ",".join(f"{e['key']}={e['value']}" for e in elastic.get("rdzvConf", []))
        or None,
        "PET_STANDALONE": "" if elastic.get("standalone") else None,
    }
