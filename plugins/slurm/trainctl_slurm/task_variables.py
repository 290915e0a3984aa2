"""Slurm's variables of a task, as they would be if srun had started each worker.

srun starts one agent a node, which drops those of its own task. Frameworks that look for Slurm
would otherwise count the nodes as the ranks.
"""

from __future__ import annotations

from trainctl import Context, EnvVar


def task_variables(ctx: Context) -> list[EnvVar]:
    nodes, is_ranked = ctx.role_nodes, ctx.has_ranks
    each = ctx.procs_per_node if is_ranked else 1
    tasks = "${WORLD_SIZE}" if is_ranked else "${TRAINCTL_NNODES}"
    count = "${TRAINCTL_NNODES}" if ctx.job.elastic else nodes
    layout = f"{each}(x{count})" if nodes > 1 else str(each)
    values = {
        "PROCID": "${RANK}" if is_ranked else "${TRAINCTL_NODE_RANK}",
        "LOCALID": "${LOCAL_RANK}" if is_ranked else "0",
        "NODEID": "${TRAINCTL_NODE_RANK}",
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), tasks),
        "NTASKS_PER_NODE": str(each),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), layout),
    }
    if ctx.job.elastic or ctx.role:
        values |= dict.fromkeys(("NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES"), str(count))
    if each > 1:
        values["CPUS_PER_TASK"] = "${TRAINCTL_SLURM_CPUS}"  # node.sh.j2 works it out
    elif ctx.procs_per_node > 1:
        # By this name Lightning knows that it must start its own workers, as in a shell of srun's.
        values["JOB_NAME"] = "bash"
    return [
        EnvVar(f"SLURM_{name}", value, "expand" if "$" in value else "set", workers_only=True)
        for name, value in values.items()
    ]
