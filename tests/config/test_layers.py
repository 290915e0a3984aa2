import json

import pytest

from planning.kit import plugin
from trainctl import Problem
from trainctl.cli.job_options import pairs
from trainctl.config.targets import Targets
from trainctl.planning import read_secrets

TARGETS = """
    x-common: &common {backend: racks}
    prod:
      <<: *common
      image: target:1
      options: {queue: batch, selector: {pool: a, zone: b}}
      env: {FROM: target, CACHE: /cache, PATH: {prepend: /t}}
      activate: {conda: base}
      mounts:
        data: {claim: datasets, read_only: true}
        runs: {bucket: acme-runs}
        tools: {path: /opt/tools, always: true}
        unused: /unused
      output_root: runs
      secrets:
        HF_TOKEN: {secret: hf, key: token, optional: true}
      setup: [echo target]
"""


def test_later_layers_win(planner):
    recipe = """
        run: [t]
        env: {A: recipe, B: recipe, C: recipe, D: recipe}
        backends:
          racks: {env: {B: backends, C: backends, D: backends}}
          paper: {env: {A: wrong}}
        targets:
          prod: {env: {C: targets, D: targets}}
          other: {env: {A: wrong}}
    """
    plan = planner(recipe, targets=TARGETS, target="prod", set=pairs("--set", ["env.D=flag"]))
    assert {v.name: (v.value, v.origin.rpartition("/")[2]) for v in plan.user_env} == {
        "FROM": ("target", "targets.yaml:6"),
        "CACHE": ("/cache", "targets.yaml:6"),
        "PATH": ("/t", "targets.yaml:6"),
        "A": ("recipe", "trainctl.yaml:2"),
        "B": ("backends", "trainctl.yaml:4"),
        "C": ("targets", "trainctl.yaml:7"),
        "D": ("flag", "--set env.D"),
    }
    assert (plan.backend, plan.job.image) == ("racks", "target:1")
    assert planner(backend="racks").job.image == "default:1"


def test_maps_merge_and_null_unsets(planner):
    recipe = """
        run: [t]
        image: null
        env: {CACHE: null, PATH: {append: /r}}
        activate: {venv: /v}
        options: {queue: null, selector: {zone: null, rack: c}}
    """
    plan = planner(recipe, targets=TARGETS, target="prod")
    assert (plan.job.image, plan.options["queue"]) == (None, None)
    assert plan.options["selector"] == {"pool": "a", "rack": "c"}
    assert [v.mode for v in plan.user_env] == ["set", "unset", "append"]  # FROM, CACHE, PATH
    assert (plan.job.activate.venv, plan.job.activate.conda) == ("/v", None)


@pytest.mark.parametrize(
    ("more", "own"),
    [("", ["a"]), ("backends: {racks: {setup: [b]}}", ["b"]), ("targets: {prod: {setup: }}", [])],
)
def test_step_lists_add_to_the_targets_but_replace_each_other(planner, more, own):
    plan = planner(f"run: [t]\nsetup: [a]\n{more}", targets=TARGETS, target="prod")
    assert [step.run for step in plan.job.setup] == ["echo backend", "echo target", *own]


@pytest.mark.parametrize("keys", ["plugins: []", "plugins: null", "skip: [site]"])
def test_a_recipe_cannot_switch_off_a_target_plugins_validation(planner, keys):
    error = planner.error(
        f"run: [t]\n{keys}",
        targets="t: {backend: paper, plugins: [site]}",
        target="t",
        plugins={"site": plugin(validate=[Problem("a label is needed")])},
    )
    assert error == "a label is needed [site]"


def test_a_secret_keeps_the_source_that_the_target_gave(planner):
    plan = planner("run: [t]\nsecrets: [HF_TOKEN, OTHER]", targets=TARGETS, target="prod")
    first, second = plan.job.secrets
    assert (first.secret, first.key, first.optional, second.name) == ("hf", "token", False, "OTHER")

    planner.sandbox.write("token", "from-a-file\r\n")
    plan = planner("run: [t]\nsecrets: [{name: HF_TOKEN, file: token}]", target="prod")
    assert read_secrets(plan.job) == {"HF_TOKEN": "from-a-file"}


def test_a_job_gets_only_the_mounts_that_it_needs(planner):
    plan = planner("run: [t]\nmounts: [data]", targets=TARGETS, target="prod")
    assert {m.name: m.location for m in plan.mounts} == {
        "data": "/mnt/data",
        "tools": "/opt/tools",
        "runs": "/mnt/runs",
    }
    assert plan.output_dir == f"/mnt/runs/project/{plan.run_id}"


def test_a_later_binding_replaces_the_whole_of_an_earlier(planner):
    plan = planner(targets=TARGETS, target="prod", set={"mounts.data": "/elsewhere"})
    data = next(mount for mount in plan.mounts if mount.name == "data")
    assert (data.path, data.claim, data.read_only) == ("/elsewhere", None, False)


def test_a_recipes_options_are_for_its_own_backend(planner):
    recipe = "run: [t]\nbackend: racks\noptions: {queue: mine}"
    assert planner(recipe, backend=None).options["queue"] == "mine"
    assert planner(recipe, backend="paper").options["queue"] is None
    assert planner("run: [t]\noptions: {queue: any}").options["queue"] == "any"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("backends: {racks: {nodez: 2}}", "backends.racks: unknown key 'nodez'"),
        ("backends: {racks: {options: {link: 2}}}", "unknown racks option 'link'; did you mean"),
        ("backends: {rakcs: {nodes: 2}}", "unknown backend 'rakcs'; did you mean 'racks'?"),
        ("backend: racks\noptions: {qeue: a}", "unknown racks option 'qeue'"),
        ("targets: {prod: {stop: {grace: 5}}}", "targets.prod.stop.grace: 5 needs a unit"),
        ("targets: {prod: {options: {qeue: a}}}", "unknown racks option 'qeue'"),
        ("nodes: many\nbackends: {paper: {nodes: 2}}", "nodes: expected a whole number"),
    ],
)
def test_what_this_run_does_not_use_is_still_checked(planner, keys, expected):
    assert expected in planner.error(f"run: [t]\n{keys}", targets=TARGETS)


def test_an_entry_for_a_backend_that_is_not_installed_only_warns(planner):
    plan = planner("run: [t]\nbackends: {elsewhere: {options: {x: 1}}}")
    assert plan.warnings == ("trainctl.yaml:2: the backend 'elsewhere' is not installed here",)


def test_bad_targets(planner):
    assert "did you mean 'prod'?" in planner.error(targets=TARGETS, target="prd")
    assert "not both" in planner.error(target="prod", backend="paper")
    error = planner.error(targets="t:\n  backend: papr", target="t")
    assert "targets.yaml:2: unknown backend 'papr'; did you mean 'paper'?" in error
    assert "t: unknown key 'mount'" in planner.error(targets="t: {mount: {}}", target="t")


def test_the_users_targets_hide_the_systems(sandbox, monkeypatch):
    monkeypatch.delenv("TRAINCTL_TARGETS")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(sandbox.project / "user"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(sandbox.project / "system"))
    sandbox.write("user/trainctl/targets.yaml", "a: {}")
    sandbox.write("system/trainctl/targets.yaml", "a: {}\nb: {}")
    found = [Targets().lineage(name)[-1].node for name in "ab"]
    assert [node.where.partition("/")[0] for node in found] == ["user", "system"]


def test_paths_start_from_the_file_that_holds_them(planner):
    root = planner.sandbox.root
    (root / "data").mkdir()
    targets = "t: {mounts: {data: data}, output_root: out, activate: {venv: ~/env}}"
    plan = planner("run: [t]\nmounts: [data]", targets=targets, target="t", backend="local")
    assert plan.mounts[0].path == str(root / "data")
    assert plan.output_dir == str(root / "out/project" / plan.run_id)
    assert plan.job.activate.venv == str(root / "home/env")

    assert planner("run: [t]\nactivate: {venv: ~/env}").job.activate.venv == "~/env"
    assert "must be an absolute path" in planner.error("run: [t]\nmounts: {data: data}")


def test_code_in_its_short_and_long_forms(planner):
    project = planner.sandbox.project
    for folder in ("sub/x", "sub/y"):
        (project / folder).mkdir(parents=True)
    code = planner("run: [t]\ncode: {git: a:b, ref: v1, cwd: x}", set={"code": "sub"}).job.code
    assert (code.path, code.git, code.ref, code.cwd) == (str(project / "sub"), None, None, "x")
    code = planner("run: [t]\ncode: sub", set={"code.cwd": "y"}).job.code
    assert (code.path, code.cwd) == (str(project / "sub"), "y")
    assert planner("run: [t]\ncode: {cwd: sub}").job.code.path == str(project)
    plan = planner("run: [t]\ncode: {cwd: sub}", set={"code": "none"})
    assert (plan.job.code, plan.code) == (None, None)


def test_flags_are_read_by_the_type_of_their_key(planner):
    overrides = [
        'env.JSON={"a": [1]}',
        "env.EMPTY=",
        "env.EQUALS=a=b: #c",
        "env.PATH.prepend=/x",
        "labels.example.com/team=1.10",
        "run=[python, a b, 3.10]",
        "persist=out",
        "options.queue=[q]",
    ]
    options = ["selector.a.b/c=d", "extra_args=[-F, x]", r"patch.spec.a\.b=3", 'patch.text="3"']
    plan = planner(set=pairs("--set", overrides), options=pairs("-o", options))
    assert {v.name: v.value for v in plan.user_env} == {
        "JSON": '{"a": [1]}',
        "EMPTY": "",
        "EQUALS": "a=b: #c",
        "PATH": "/x",
    }
    assert plan.job.labels == {"example.com/team": "1.10"}
    assert (plan.command, plan.job.persist) == (("python", "a b", "3.10"), ("out",))
    assert (plan.options["queue"], plan.options["extra_args"]) == ("[q]", ("-F", "x"))
    assert plan.options["selector"] == {"a.b/c": "d"}
    assert plan.options["patch"] == {"spec": {"a.b": 3}, "text": "3"}
    assert planner(set=pairs("--set", ["run=[ -f x ] && y"])).job.run == "[ -f x ] && y"


@pytest.mark.parametrize(
    ("flag", "pair", "expected"),
    [
        ("--set", "nodez=2", "--set nodez: unknown key 'nodez'; did you mean 'nodes'?"),
        ("--set", "setup.0=x", "a list is set whole"),
        ("--set", "nodes.x=1", "nodes: expected one value"),
        ("--set", "run=[a, 'b]", "not valid YAML"),
        ("-o", "qeue=a", "-o qeue: unknown paper option 'qeue'; did you mean 'queue'?"),
        ("-o", "exclusive=maybe", "-o exclusive: options.exclusive: expected true or false"),
        ("-o", "links=2", "does not apply to the scheduler 'paper' with the machine 'generic'"),
    ],
)
def test_bad_flags(planner, flag, pair, expected):
    assert expected in planner.error(**{"options" if flag == "-o" else "set": pairs(flag, [pair])})


def test_the_command_lines_flags(sandbox):
    sandbox.write("it's here/a recipe.yaml", "run: [t]\nmounts: [my.data]\nnodes: 9")
    flags = ["--nodes", 2, "--procs-per-node", 3, "--image", "i:1", "--mount", "my.data=d é"]
    done = sandbox.cli("plan", "it's here/a recipe.yaml", *flags, "--json", "--", "--json", code=0)
    plan = json.loads(done.stdout)
    assert (plan["name"], plan["world_size"], plan["job"]["image"]) == ("it-s-here", 6, "i:1")
    assert plan["command"] == ["t", "--json"]
    assert plan["mounts"][0]["path"] == str(sandbox.project / "d é")
