"""`launcher: ray`: Ray on every node of a role, and the role's command once, as its driver."""

from __future__ import annotations

import json
import posixpath
import re
import sys
from collections.abc import Iterator

from trainctl import Context, EnvVar, Problem, Ready, Rule, Step, Wrapper, hookimpl
from trainctl.launchers import script_of

_CHECK = """\
if ! command -v ray >/dev/null; then
  echo "ray.check: there is no \\`ray\\` on this node's PATH" >&2
  exit 1
fi
"""
_WARN_OF_AGE = """\
[ "$TRAINCTL_NODE_RANK" = 0 ] || exit 0
python3 - >>"$TRAINCTL_WARNINGS" <<'END'
import importlib.util, os
spec = importlib.util.find_spec("ray")
if spec and spec.origin and not os.path.isdir(spec.origin[:-11] + "_private/authentication"):
    print("this Ray takes no token, so whoever reaches its ports can run code; use 2.52 or later")
END
"""
_STARTED = Ready(run='[ -e "$TRAINCTL_SERVICE_DIR/started" ]')

RULES = (
    Rule(
        name="ray.missing",
        pattern=r"ray\.check: there is no",
        advice="`launcher: ray` uses the image's own Ray. Add `ray[default]` to the image, to "
        "`setup` or to the environment that `activate` enters.",
    ),
    Rule(
        name="ray.out_of_memory",
        pattern=r"ray\.exceptions\.OutOfMemoryError|killed due to the node running low on memory",
        kind="oom",
        advice="Ray ended a task for lack of memory. Ask for more, or run fewer at once.",
    ),
    Rule(
        name="ray.daemon",
        pattern=r"Ray's (raylet|gcs_server) has ended",
        advice="Ray's logs are among that node's artifacts. With `restarts`, Ray starts anew.",
    ),
    Rule(
        name="ray.node_died",
        pattern=r"NodeDiedError|LocalRayletDiedError|actor is dead because its node has died",
        echo=True,
        advice="Ray lost a node. The cause is in Ray's logs, among that node's artifacts.",
    ),
)


@hookimpl
def trainctl_validate(ctx: Context) -> Iterator[Problem]:
    if ctx.job.launcher == "ray" and re.search(r"(^|[\s;&|])ray (start|stop)\b", _text(ctx)):
        yield Problem(
            "`run` starts or stops Ray, which `launcher: ray` does; give it the driver alone",
            "warning",
        )


@hookimpl
def trainctl_environment(ctx: Context) -> Iterator[EnvVar]:
    if ctx.job.launcher != "ray":
        return
    head = _loopback(ctx) or "${TRAINCTL_ROLE_ADDR}"
    yield EnvVar("RAY_ADDRESS", f"{head}:${{TRAINCTL_ROLE_PORT}}", "expand")
    yield EnvVar("RAY_USAGE_STATS_ENABLED", "0", "default")
    yield EnvVar("RAY_AUTH_MODE", "token")
    if all(secret.name != "RAY_AUTH_TOKEN" for secret in ctx.job.secrets):
        yield EnvVar("RAY_AUTH_TOKEN", mode="token")


@hookimpl
def trainctl_compile(ctx: Context) -> list[Step]:
    """A role may have a PATH of its own, so there the services do the check."""
    run = _CHECK * (not ctx.job.roles) + _WARN_OF_AGE
    return [Step(name="ray.check", run=run)] if "ray" in ctx.job.launchers else []


@hookimpl
def trainctl_services(ctx: Context) -> list[Step]:
    if ctx.job.launcher != "ray":
        return []
    return [
        Step(name="ray.head", run=_CHECK + _script(ctx, "head"), scope="once", ready=_STARTED),
        Step(name="ray.node", run=_CHECK + _script(ctx, "node"), ready=_STARTED, required=True),
    ]


@hookimpl
def trainctl_launch(ctx: Context) -> list[Wrapper]:
    wrapper = Wrapper(name="ray.driver", run=_script(ctx, "driver"))
    return [wrapper] if ctx.job.launcher == "ray" else []


@hookimpl
def trainctl_diagnose(ctx: Context) -> tuple[Rule, ...]:
    return RULES


def _script(ctx: Context, part: str) -> str:
    devices, vendor = ctx.machine.accelerators, ctx.machine.gpu_vendor
    program = next((word for word in _text(ctx).split() if word.endswith(".py")), "")
    facts = {
        "gpus": devices.count if devices and devices.kind == "gpu" else 0,
        "amd": bool(vendor and vendor.name == "amd"),
        "cpus": _requested_cpus(ctx),
        "sharing": ctx.job.nodes if ctx.family == "local" else 1,
        "loopback": _loopback(ctx),
        "program_dir": posixpath.dirname(program),
        "kept": sorted(ctx.job.env),
    }
    return script_of("ray_node.py", part, json.dumps(facts))


def _text(ctx: Context) -> str:
    run = ctx.job.run
    return run if isinstance(run, str) else " ".join(word for word in run if isinstance(word, str))


def _loopback(ctx: Context) -> str | None:
    """For 127.0.0.1, Ray would take the address that leads to a public DNS server."""
    return "127.0.0.2" if ctx.family == "local" and sys.platform == "linux" else None


def _requested_cpus(ctx: Context) -> int | None:
    """A pod's request limits nothing, so its node cannot find it out."""
    match = re.fullmatch(r"([\d.]+)(m?)", str(ctx.options.get("cpu")))
    return match and max(int(float(match[1]) / (1000 if match[2] else 1)), 1)
