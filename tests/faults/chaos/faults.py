"""How each fault is thrown. Each gives something true if it struck: a victim, if it has one."""

import signal
import time

from faults.chaos.journal import Line
from faults.chaos.processes import (
    agent_processes,
    is_frozen,
    job_processes,
    send,
    supervisors,
)
from lab.k8s_fixtures import KubectlError

BLIP = 2.0


def _signal_process(trial, node, phases, number):
    lines = trial.journal.read()
    for process in job_processes(trial.harness):
        has_started = Line(process.phase, "starts", process.attempt, process.who) in lines
        is_wanted = process.node == node and process.phase in phases and has_started
        if is_wanted and send([process.pid], number):
            return process
    return None


def kill_worker(trial, node):
    return _signal_process(trial, node, ["train"], signal.SIGKILL)


def crash_worker(trial, node):
    """It exits 7."""
    return _signal_process(trial, node, ["train"], signal.SIGUSR2)


def spoil_host(trial, node):
    """It prints an error that blames its host, and exits 8."""
    return _signal_process(trial, node, ["train"], signal.SIGUSR1)


def kill_step(trial, node):
    return _signal_process(trial, node, ["setup", "finalize"], signal.SIGKILL)


def _both(trial, node):
    guardians, children = agent_processes(trial.harness, trial.run_id, node)
    return guardians + children


def kill_agent(trial, node):
    return send(agent_processes(trial.harness, trial.run_id, node)[1], signal.SIGKILL)


def kill_guardian(trial, node):
    return send(agent_processes(trial.harness, trial.run_id, node)[0], signal.SIGKILL)


def kill_both(trial, node):
    pids = _both(trial, node)
    send(pids, signal.SIGSTOP)  # or the second would have time to tidy up after the first
    return send(pids, signal.SIGKILL)


def _freeze(trial, pids):
    trial.frozen += pids
    return send(pids, signal.SIGSTOP)


def freeze_agent(trial, node):
    return _freeze(trial, agent_processes(trial.harness, trial.run_id, node)[1])


def freeze_both(trial, node):
    return _freeze(trial, _both(trial, node))


def blip(trial, node):
    pids = [pid for pid in _both(trial, node) if not is_frozen(pid)]
    if struck := send(pids, signal.SIGSTOP):
        time.sleep(BLIP)
        send(pids, signal.SIGCONT)
    return struck


def kill_supervisor(trial, node):
    return send(supervisors(trial.run_id), signal.SIGKILL)


def freeze_supervisor(trial, node):
    return send(supervisors(trial.run_id), signal.SIGSTOP)


def preempt(trial, node):
    """The harness's own way waits for a victim, which may never come."""
    harness = trial.harness
    if not (pids := _both(trial, node)):
        return False
    if trial.case.scheduler == "local":
        return send(pids, signal.SIGTERM)
    if trial.case.scheduler == "slurm":
        return _scancel(harness, "--signal=TERM")
    for pod in harness.pods(trial.run_id, node)[-1:]:
        if "deletionTimestamp" not in pod["metadata"]:
            try:
                _evict(harness.namespace, pod["metadata"]["name"])
            except KubectlError:  # it has just gone
                return False
            return True
    return False


def _evict(namespace, name):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction"
    namespace.lab.kubectl("create", "--raw", path, "--filename=-", stdin=eviction)


def _scancel(harness, *flags):
    states = ("RUNNING",) if flags else ("RUNNING", "PENDING")
    jobs = [line.split()[0] for line in harness.queued() if line.split()[1] in states]
    for job in jobs:
        harness.lab.slurm("scancel", *flags, job, check=False)
    return bool(jobs)


def delete_job(trial, node):
    """With the cluster's own command, behind trainctl's back."""
    if trial.case.scheduler == "slurm":
        return _scancel(trial.harness)
    which = (trial.case.scheduler, f"--selector=trainctl/run={trial.run_id}")
    deleted = trial.harness.namespace.kubectl("delete", *which, "--wait=false", "-oname")
    return trial.run_id in deleted  # It also says so when there is none yet.


def cancel(trial, node, *flags):
    if trial.is_submitting():  # It would be refused, with the advice to try again.
        return False
    done = trial.harness.sandbox.cli("cancel", "--no-wait", *flags, trial.run_id)
    trial.keep("cancel", done.stderr)
    if done.returncode:
        trial.problems.append(f"cancel exited {done.returncode}: {done.stderr}")
    return "nothing to cancel" not in done.stderr


def force_cancel(trial, node):
    return cancel(trial, node, "--force")


def kill_client(trial, node):
    if trial.client.poll() is not None:
        return False
    trial.client.kill()
    trial.client.wait()
    trial.follow_again()
    return True
