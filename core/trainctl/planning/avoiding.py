"""The hosts that a new run keeps off."""

from __future__ import annotations

import contextlib
import time

import attrs

from trainctl.model.machine import LOCAL
from trainctl.model.plan import Plan
from trainctl.planning.staging import Staging
from trainctl.runs.records import RecordError, Records
from trainctl.scheduler import Scheduler

_DAY = 24 * 3600


def with_hosts_to_avoid(plan: Plan, scheduler: Scheduler, staging: Staging) -> Plan:
    if plan.family == LOCAL:
        return plan
    if (given := plan.options["avoid_nodes"]) is not None:
        return attrs.evolve(plan, avoid_nodes=tuple(given))
    if plan.offline:
        return plan
    if not (hosts := staging.once((plan.target, plan.backend), lambda: _lately_blamed(plan))):
        return plan
    avoiding, names = attrs.evolve(plan, avoid_nodes=hosts), ", ".join(hosts)
    if staging.once((hosts, id(plan.site)), lambda: scheduler.can_avoid(avoiding)):
        note = f"keeping off {names}, which your runs blamed in the last day; to use such hosts"
        plan, note = avoiding, f"{note}, pass -o 'avoid_nodes=[]'"
    else:
        note = f"your runs blamed {names} in the last day, but this one cannot be kept off them"
    return attrs.evolve(plan, warnings=(*plan.warnings, note))


def _lately_blamed(plan: Plan) -> tuple[str, ...]:
    """A record is written when its result is first seen, so older files need not be opened."""
    records, since, hosts = Records(), time.time() - _DAY, set[str]()
    for name in records.names() if records.folder.is_dir() else ():
        with contextlib.suppress(OSError, RecordError):
            result = None
            if (records.folder / name).stat().st_mtime > since:
                result = records.load(name).result
            is_here = result and (result.target, result.backend) == (plan.target, plan.backend)
            if result and is_here and (result.ended or result.created) > since:
                hosts.update(result.blamed or ())
    return tuple(sorted(hosts))
