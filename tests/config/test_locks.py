"""Every route to a locked key or step is closed, and all else stays open."""

import pytest
import yaml

import trainctl
from planning.kit import plugin, step
from trainctl import Recipe, Registry, UsageError

PLUGINS = {
    "site": plugin(setup_network=[step("site.disk", replaces="check.disk")]),
    "mine": plugin(setup_network=[step("mine.disk", replaces="site.disk")]),
}
TARGETS = """
x-site:
  image: site/train:1
  time_limit: 1h
  hang_timeout: 10m
  plugins: [site]
  env: {PROXY: site}
  labels: {site.example/team: a}
  secrets: {KEY: {file: key, optional: true}}
  mounts: {runs: {path: /runs}}
  output_root: runs
  setup: [{name: scan, run: scan}]
  checks: [{name: links, run: links}]
  finalize: [report]
  monitor: {gpus: 10s}
  locked: [image, time_limit, hang_timeout, launcher, env.PROXY, labels.site.example/team,
           secrets.KEY, output_root, finalize, scan, links, site.disk, core.gpus]
slurm:
  extends: x-site
  backend: slurm
  options: {partition: gpu, qos: low, container: docker, sbatch_args: [--account=lab]}
  locked: [backend, options.partition, options.qos, options.account, options.gpus_per_node]
k8s:
  extends: x-site
  backend: k8s
  options:
    priority_class: low
    gpus_per_node: 4
    node_selector: {pool: a}
    pod_patch: {spec: {securityContext: {runAsNonRoot: true}, nodeSelector: {pool: b}}}
  locked: [options.priority_class, options.queue, options.node_selector.pool,
           options.gpus_per_node, options.pod_patch.spec.securityContext]
gke: {backend: gke_a4x, image: i, options: {privileged: false},
      locked: [options.spot, options.privileged]}
moved: {extends: slurm, options: {partition: debug}}
patched: {extends: k8s, options: {pod_patch: {spec: {priorityClassName: high}}}}
unlocked: {extends: slurm, locked: [], skip: [scan]}
aws: {backend: aws_trn, options: {queue: slow}, locked: [options.queue]}
elsewhere: {extends: slurm, backend: aws_trn}
"""


@pytest.fixture(scope="module")
def registry():
    return Registry(PLUGINS)


@pytest.fixture
def plan(sandbox, registry):
    sandbox.targets.write_text(TARGETS)

    def plan(target, keys="{}", **given):
        recipe = Recipe({"run": "true", "code": "none", **yaml.safe_load(keys)})
        return trainctl.plan(recipe, target=target, offline=True, registry=registry, **given)

    return plan


def raw(*words, option="sbatch_args"):
    return f"options: {{{option}: {['--account=lab', *words]}}}"


def pod(spec):
    return f"options: {{pod_patch: {{spec: {spec}}}}}"


def node(fields):
    return pod(f"{{containers: [{{name: node, {fields}}}]}}")


ROLE = "{run: null, roles: {a: {run: x, %s}}}"
CLOSED = {
    "slurm": {
        "image: other": "this changes image",
        "backends: {slurm: {image: other}}": "this changes image",
        "targets: {slurm: {time_limit: null}}": "this changes time_limit",
        "launcher: none": "this changes launcher",
        "env: null": "this changes env.PROXY",
        "env: {PROXY: {append: x}}": "this changes env.PROXY",
        "labels: {site.example/team: b}": "this changes labels.site.example/team",
        "options: null": "this changes",
        "secrets: {KEY: {file: mine}}": "this changes secrets.KEY",
        "env: {KEY: mine}": "env.KEY would overrule secrets.KEY",
        "output_dir: /mine": "output_dir would overrule output_root",
        "mounts: {runs: /mine}": "mounts.runs.path would overrule output_root",
        "options: {mounts: ['/mine:/runs']}": "options.mounts would overrule output_root",
        ROLE % "env: {PROXY: x}": "roles.a.env.PROXY would overrule env.PROXY",
        ROLE % "launcher: none": "roles.a.launcher would overrule launcher",
        "finalize: [mine]": "this changes finalize",
        "skip: [finalize.1]": "skip changes the step finalize.1",
        "skip: [scan]": "skip changes the step scan",
        "skip: [check.disk]": "skip changes the step site.disk",
        "setup: [{name: scan, run: x, replaces: scan}]": "scan replaces the step scan",
        "setup: [{run: x, replaces: scan}]": "setup.2 replaces the step scan",
        "checks: []": "checks drops the step links",
        "checks: [{name: links, run: x}]": "checks drops the step links",
        "plugins: [mine]": "mine.disk replaces the step site.disk",
        "monitor: null": "monitor.gpus would overrule core.gpus",
        raw("--partition=x"): "--partition=x in options.sbatch_args would overrule",
        raw("--part", "x"): "overrule options.partition",
        raw("-Hpx"): "overrule options.partition",
        raw("-", "px"): "overrule options.partition",
        raw("-q", "high"): "overrule options.qos",
        raw("-t5"): "overrule time_limit",
        raw("--gpus=8"): "overrule options.gpus_per_node",
        raw("--comment=x"): "overrule labels.site.example/team",
        "options: {sbatch_args: []}": "dropping --account=lab",
        "options: {gres: 'gpu:8'}": "overrule options.gpus_per_node",
        "options: {omit: [qos]}": "qos in options.omit would overrule options.qos",
        "options: {srun_args: [--container-im=x]}": "overrule image",
        "options: {container_args: [other]}": "overrule image",
        "options: {container: none}": "overrule image",
    },
    "k8s": {
        node("image: other"): "options.pod_patch.spec.containers.node.image would overrule image",
        node("env: [{name: KEY, value: x}]"): "overrule secrets.KEY",
        node("resources: {limits: {nvidia.com/gpu: 8}}"): "overrule options.gpus_per_node",
        node("resources: null"): "overrule options.gpus_per_node",
        node("volumeMounts: [{name: x, mountPath: /runs}]"): "overrule output_root",
        pod("{priorityClassName: high}"): "overrule options.priority_class",
        pod("{priorityClassName: null}"): "overrule options.priority_class",
        pod("{nodeSelector: null}"): "overrule options.node_selector.pool",
        pod("{securityContext: {runAsUser: 0}}"): "changes options.pod_patch.spec.securityContext",
        "options: {pod_patch: null}": "options.node_selector.pool",
        "options: {pod_patch: {metadata: {labels: {site.example/team: b}}}}": "overrule labels.",
        "options: {resources: {nvidia.com/gpu: 8}}": "overrule options.gpus_per_node",
        "labels: {kueue.x-k8s.io/queue-name: fast}": "overrule options.queue",
    },
    "gke": {
        "options: {node_selector: {cloud.google.com/gke-spot: 'true'}}": "overrule options.spot",
        node("securityContext: {privileged: true}"): "overrule options.privileged",
    },
    "aws": {"options: {scheduler: slurm, queue: null}": "this changes options.queue"},
    "moved": {"{}": "this changes options.partition, which the target 'slurm' locks"},
    "patched": {"{}": "overrule options.priority_class"},
    "unlocked": {"{}": "skip changes the step scan, which the target 'x-site' locks"},
    "elsewhere": {"options: {scheduler: slurm}": "this changes backend"},
}


def refusal(plan, *args, **given):
    try:
        plan(*args, **given)
    except UsageError as error:
        return str(error)
    return "nothing was refused"


@pytest.mark.parametrize("target", CLOSED)
def test_no_route_changes_what_is_locked(plan, target):
    for keys, said in CLOSED[target].items():
        assert said in refusal(plan, target, keys), keys


def test_flags_are_refused_by_their_names(plan):
    for given, start in (
        ({"set": {"image": "x"}}, "set['image']: this changes image"),
        ({"options": {"qos": "x"}}, "options['qos']: this changes options.qos"),
        ({"set": {"options.qos": "x"}}, "set['options.qos']: this changes options.qos"),
        ({"output_dir": "/mine"}, "resuming in /mine: this changes output_root"),
        ({"debug": True}, "--debug: this changes hang_timeout"),
    ):
        assert refusal(plan, "slurm", **given).startswith(start)


def test_the_same_value_and_all_that_is_not_locked_may_be_given(plan, registry):
    shared = """
        time_limit: 60m
        nodes: 2
        env: {PROXY: site, OTHER: x}
        labels: {other: x}
        secrets: [KEY]
        plugins: [site]
        setup: [{run: x, before: scan}]
        checks: [{name: links, run: links}, mine]
        skip: [check.shm]
        """
    on_slurm = plan("slurm", shared + raw("--mem=4G", "--mail-type", "END", "--gres-flags=x"))
    assert "--partition=gpu" in trainctl.render(on_slurm, registry=registry)
    patch = "{nodeSelector: {zone: z}, containers: [{name: node, resources: {limits: {cpu: 2}}}]}"
    assert "zone: z" in trainctl.render(plan("k8s", shared + pod(patch)), registry=registry)


def test_a_hold_lasts_no_longer_than_a_locked_time_limit(sandbox):
    sandbox.target("t", {"backend": "local", "time_limit": "1h", "locked": ["time_limit"]})
    with pytest.raises(UsageError, match="--for: this changes time_limit"):
        trainctl.hold(Recipe({"run": "true"}), 7200, target="t")


def test_a_lock_that_would_hold_nothing_is_reported(planner):
    for name, said in {
        "imagee": "did you mean 'image'",
        "stop.grase": "did you mean 'grace'",
        "options.queu": "did you mean 'queue'",
        "queue": "write options.queue",
        "nodes.max": "goes too deep",
        "check.disks": "did you mean 'check.disk'",
    }.items():
        assert said in planner.error(targets=f"t: {{backend: paper, locked: [{name}]}}", target="t")
    (warning,) = planner(targets="t: {backend: paper, locked: [scan]}", target="t").warnings
    assert "locked: this run has no step 'scan'" in warning
    assert "only a target can have it" in planner.error("run: [t]\nlocked: []")


@pytest.mark.parametrize(
    "keys",
    [
        "spares: 1",
        "mounts: {mine: {claim: ds}}",
        "mounts: {mine: {claim: other, at: /mnt/data/sub}}",
        "options: {workdir_claim: ds}",
        "options: {pod_patch: {spec: {containers: [{name: node, securityContext: {a: b}}]}}}",
    ],
)
def test_nothing_beside_a_locked_value_undoes_it(plan, sandbox, keys):
    mounts = {"data": {"claim": "ds", "read_only": True}}
    locked = ["nodes", "mounts.data", "options.pod_patch.spec.securityContext"]
    sandbox.target("t", {"backend": "k8s", "image": "i", "mounts": mounts, "locked": locked})
    plan("t", "mounts: {mine: {claim: ds, read_only: true}, more: {claim: other}}")
    with pytest.raises(UsageError, match="would overrule"):
        plan("t", keys)


def test_locks_on_all_labels_and_variables_leave_sweeps_and_chains_alone(sandbox):
    sandbox.target("t", {"labels": {"team": "a"}, "locked": ["env", "labels"]})
    first = sandbox.cli("run", "-t", "t", "--detach", "--", "true", code=0).stdout.strip()
    sandbox.cli("run", "-t", "t", "--after", first, "--sweep", "n=1", "--", "echo", "{n}", code=0)
    sandbox.cli("run", "-t", "t", "--sweep", "team=b", "--", "echo", "{team}", code=2)
