"""Checks of each node before launch. They need only bash, and pass where they cannot tell."""

from __future__ import annotations

import shlex

from trainctl.model.fields import Duration
from trainctl.model.items import Step
from trainctl.model.machine import GENERIC, LOCAL, Devices
from trainctl.model.plan import Context

NAMES = ("check.devices", "check.fabric", "check.shm", "check.disk", "check.leader")

_FAIL = """\
fail() {
  echo "$check: $1 To run anyway, add $check to \\`skip\\`." >&2
  exit 1
}
"""

_PASS = "trap - EXIT; exit 0  # It exports nothing, so the agent need not ask.\n"

_DEVICES = """\
found=0
IFS=
for file in "${TRAINCTL_DEVICE_ROOT:-}"$files; do
  if [ -e "$file" ]; then found=$((found + 1)); fi
done
if [ "$found" -lt "$count" ]; then
  fail "found $found of $count $kind devices ($files). $advice"
fi
"""

# Sets total and free, in KiB. Some FUSE file systems say 0 for both, and are passed over.
_SPACE = """\
space() {
  local pattern=' ([0-9]+) +[0-9]+ +([0-9]+) +[0-9]+% '
  [ -d "$1" ] && [[ $(exec df -Pk "$1" 2>/dev/null) =~ $pattern ]] || return 1
  total=${BASH_REMATCH[1]} free=${BASH_REMATCH[2]}
  [ "$total" -gt 0 ]
}
"""

_SHM = """\
if space "${TRAINCTL_DEVICE_ROOT:-}/dev/shm" && [ "$free" -lt "$((needed * 1024))" ]; then
  fail "/dev/shm has $((free / 1024)) MiB free, and collectives and data loaders need at least \\
$needed. Empty it, or give the container more."
fi
"""

_DISK = """\
for folder in "$PWD" "${TRAINCTL_OUTPUT_DIR:-}"; do
  if space "$folder" && [ "$free" -lt 65536 ] && [ "$free" -le "$((total / 100))" ]; then
    fail "the disk of $folder is full: $free KiB are free. Make room, or use another."
  fi
done
"""

# It keeps trying for as long as the agents would, since a blip must not end the job.
_LEADER = """\
leader="/dev/tcp/$TRAINCTL_LEADER_ADDR/$TRAINCTL_LEADER_PORT"
until error=$(LC_ALL=C; exec 2>&1; : <>"$leader"); do
  case "$error" in *"No such file"*) break ;; esac  # This bash was built without /dev/tcp.
  if [ "$SECONDS" -ge "$patience" ]; then
    fail "cannot reach node 0 at $TRAINCTL_LEADER_ADDR:$TRAINCTL_LEADER_PORT (${error##*: }). \\
Look for a firewall, a network policy or a fault in DNS."
  fi
  sleep 1
done
"""


def node_checks(ctx: Context) -> list[Step]:
    machine, several = ctx.machine, ctx.job.members > 1
    # GPUs that were just counted on this very machine need no second look, and under WSL they
    # have no device files.
    counted = ctx.family == LOCAL and machine.name == GENERIC.name and ctx.site.gpus_per_node
    steps = []
    if machine.accelerators and not counted:
        advice = "Check the node's driver, and that the job is given its devices."
        steps += _devices("check.devices", machine.accelerators, advice)
    if machine.fabric and several:
        advice = "Without them, traffic between nodes would fall back to TCP."
        steps += _devices("check.fabric", machine.fabric, advice)
    # A container's default of 64 MiB is too little for NCCL.
    shm_needed = 128 if machine.accelerators and ctx.world_size > 1 else 1
    steps.append(_check("check.shm", _SPACE + _SHM, needed=shm_needed))
    steps.append(_check("check.disk", _SPACE + _DISK))
    if several and ctx.family != LOCAL:
        patience = round(ctx.job.node_timeout)
        steps.append(_check("check.leader", _LEADER, limit=patience + 600, patience=patience))
    return steps


def _devices(name: str, devices: Devices, advice: str) -> list[Step]:
    if not devices.files or not devices.count:
        return []
    values = {"files": devices.files, "count": devices.count, "kind": devices.kind}
    return [_check(name, _DEVICES, limit=600, advice=advice, **values)]


def _check(name: str, script: str, *, limit: float = 600, **values: object) -> Step:
    """`limit` turns a mount that hangs into a failure with a name."""
    values = {"check": name, **values}
    header = "".join(f"{key}={shlex.quote(str(value))}\n" for key, value in values.items())
    return Step(name=name, run=header + _FAIL + script + _PASS, timeout=Duration(limit))
