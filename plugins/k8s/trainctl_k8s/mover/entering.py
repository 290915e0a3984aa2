"""Running a command in a job's pod, or once those are gone, in a data mover."""

from __future__ import annotations

from collections.abc import Sequence

from trainctl import AGENT_PYTHON_FLAGS, Streams, UnreachableError, UsageError
from trainctl_k8s.client.exec_channel import ExecChannel, attach
from trainctl_k8s.client.kinds import POD
from trainctl_k8s.manifests import names
from trainctl_k8s.mover.session import Mover
from trainctl_k8s.run.handle import Handle
from trainctl_k8s.run.pod_state import Pod

_PYTHON = ("python3", *AGENT_PYTHON_FLAGS)


def enter(
    job: Handle,
    node: int,
    command: Sequence[str],
    *,
    tty: bool = False,
    streams: Streams = (0, 1, 2),
) -> int:
    if not (pod := _running_pod(job, node)):
        raise UnreachableError(f"node {node} has no running pod; `trainctl status` says why")
    argv = [
        *(*_PYTHON, names.AGENT, "exec", "--work", names.WORK_DIR),
        *("--run", job.address.run_id, "--node", str(node)),
        *(("--", *command) if command else ()),
    ]
    channel = ExecChannel(job.api, pod.name, pod.container, argv, timeout=None, tty=tty)
    return attach(channel, tty=tty, streams=streams)


def python_at_output(job: Handle, output_dir: str, program: str, streams: Streams) -> int:
    """A pod of the job comes first, as its claim may allow no other node."""
    address = job.address
    if pod := _running_pod(job, 0):
        argv = [*_PYTHON, "-c", program, output_dir]
        channel = ExecChannel(job.api, pod.name, pod.container, argv, timeout=None)
        return attach(channel, streams=streams)
    if not address.mover:
        raise UsageError(
            f"{output_dir} was on no lasting storage, and no pod of the job runs. "
            "With the option workdir_claim, or `output_root` on a mount, files outlast the pods"
        )
    with Mover(job.api, address.mover, address.stuck_timeout) as mover:
        return attach(mover.python(program, output_dir), streams=streams)


def _running_pod(job: Handle, node: int) -> Pod | None:
    """Only that node's are listed, since `exec --all` asks for each node in turn."""
    controller = job.controller
    selector = controller.pod_selector.format(job.address.name)
    selector += f",{controller.node_label}={node}" if node else ""  # Node 0 may lack the label.
    items = job.api.items(POD, labelSelector=selector)
    own = (i for i in items if int(i["metadata"]["labels"].get(controller.node_label, 0)) == node)
    pods = (Pod(item, node, controller.container) for item in own)
    return max((pod for pod in pods if pod.running), key=lambda pod: pod.created, default=None)
