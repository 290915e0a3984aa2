"""The key `roles`, and the keys of the job that follow from it."""

from __future__ import annotations

from collections.abc import Mapping

import attrs

from trainctl.config.convert import Converter
from trainctl.config.nodes import Node
from trainctl.model.job import MAX_ROLES, Job, Role, role_name


def keys_from_roles(keys: Mapping[str, Node], nodes: Node | None) -> dict[str, Node]:
    """`run` and `nodes`, for a job with roles. `nodes` is that key, if the user gave it."""
    given = keys.get("roles")
    if given is None or given.is_null:
        return {}
    roles: dict[str, Role] = Converter().convert(given, Mapping[str, Role], "roles", role_name)
    if not roles:
        return {}
    if "run" in keys and not keys["run"].is_null:
        raise keys["run"].error(
            "run", "a job has `run` or `roles`, not both; move it into a role, or set it to null"
        )
    if len(roles) > MAX_ROLES:
        raise given.error("roles", f"a job has at most {MAX_ROLES}; join some")
    if len({name.upper().replace("-", "_") for name in roles}) < len(roles):
        raise given.error("roles", "two names would give the same variables; rename one")
    main = [name for name, role in roles.items() if not role.background]
    if not main:
        raise given.error("roles", "all are `background`, so none would end the job; change one")
    total = sum(role.nodes for role in roles.values())
    if nodes and not nodes.is_null and Converter().convert(nodes, int, "nodes") != total:
        parts = " + ".join(f"{role.nodes} of {name}" for name, role in roles.items())
        raise nodes.error(
            "nodes",
            f"the roles add up to {total} ({parts}), not {nodes.value}; leave `nodes` out, and "
            f"size a role with --set roles.{main[-1]}.nodes=N",
        )
    return {"run": given.entries()[main[-1]].entries()["run"], "nodes": given.holding(str(total))}


def with_roles_filled_in(job: Job) -> Job:
    """Each role takes what it lacks from the job, which then looks like its main role."""
    roles = {
        name: attrs.evolve(
            role,
            launcher=role.launcher or job.launcher,
            procs_per_node=role.procs_per_node or job.procs_per_node,
        )
        for name, role in job.roles.items()
    }
    return attrs.evolve(job, roles=roles).as_role(job.main_role) if job.main_role else job
