"""The site and machine plugins, installed by pip and used through the command line."""

import ast
import importlib
import json

import pytest
import yaml

from kit.places import EXAMPLES

LABELS = {"cost-centre": "42"}


def rendered(sandbox, *flags):
    text = sandbox.cli("render", "--image", "registry.example/train:1", *flags, code=0).stdout
    return {found["kind"]: found for found in yaml.safe_load_all(text) if found}


@pytest.mark.parametrize("name", ["acme", "nimbus", "hosts"])
def test_an_example_imports_only_public_names(name):
    imported = []
    for path in (EXAMPLES / "plugins" / name).glob("trainctl_*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported += [(node.module, alias.name) for alias in node.names]
            elif isinstance(node, ast.Import):
                imported += [(alias.name, None) for alias in node.names]
    ours = [
        (module, item)
        for module, item in imported
        if module.startswith("trainctl") and not module.startswith(f"trainctl_{name}")
    ]
    assert ours
    for module, item in ours:
        assert module in ("trainctl", "trainctl_k8s", "trainctl_slurm")
        assert item in importlib.import_module(module).__all__


@pytest.mark.examples
class TestSite:
    @pytest.fixture(autouse=True)
    def _target(self, sandbox, install):
        install("acme")
        sandbox.target("here", {"backend": "local", "plugins": ["acme"]})
        sandbox.target("cluster", {"backend": "k8s", "plugins": ["acme"]})

    @pytest.mark.parametrize("name", ["__init__.py", "policy.py"])
    def test_its_rules_and_its_policy_are_each_under_50_lines(self, name):
        path = EXAMPLES / "plugins/acme/trainctl_acme" / name
        assert len(path.read_text().splitlines()) < 50

    def test_installing_it_changes_no_job(self, sandbox):
        sandbox.recipe(run="true")
        stdout = sandbox.cli("plan", code=0).stdout
        assert "check.disk" in stdout
        assert "acme." not in stdout

    def test_a_recipe_cannot_escape_the_label(self, sandbox):
        sandbox.recipe(run="true", plugins=[])
        assert "needs a cost centre" in sandbox.cli("run", "-t", "here", code=2).stderr

    def test_the_mirror_and_the_rule_reach_a_run(self, sandbox):
        script = 'echo "$PIP_INDEX_URL"; echo "lake: ticket a1 has expired"; exit 3'
        sandbox.recipe(run=script, labels=LABELS, env={"ACME_MIN_FREE_MIB": "1"})
        done = sandbox.cli("run", "-t", "here", code=3)
        assert "[rank 0] https://mirror.acme.example/simple" in done.stdout
        assert "acme login" in sandbox.status()["failure"]["advice"]

    def test_its_check_takes_the_place_of_the_built_in_one(self, sandbox):
        sandbox.recipe(run="true", labels=LABELS, env={"ACME_MIN_FREE_MIB": str(10**15)})
        sandbox.cli("run", "-t", "here", code=1)
        assert sandbox.status()["failure"]["step"] == "acme.disk"
        assert '"check.disk"' not in sandbox.cli("render", "-t", "here", code=0).stdout

    def test_pods_get_the_volume(self, sandbox):
        sandbox.recipe(run="true", labels=LABELS)
        pod = rendered(sandbox, "-t", "cluster")["Job"]["spec"]["template"]["spec"]
        assert {"name": "ssd", "hostPath": {"path": "/mnt/ssd"}} in pod["volumes"]
        assert {"name": "ssd", "mountPath": "/ssd"} in pod["containers"][0]["volumeMounts"]

    def test_no_patch_gets_round_the_images(self, sandbox):
        patch = {"spec": {"containers": [{"name": "node", "image": "other.example/a"}]}}
        options = {"pod_patch": patch, "sidecars": [{"image": "other.example/b"}]}
        sandbox.recipe(run="true", labels=LABELS, image="registry.example/a", options=options)
        for command in ("plan", "render"):
            stderr = sandbox.cli(command, "-t", "cluster", code=2).stderr
            assert "other.example/a is not allowed" in stderr
            assert "other.example/b is not allowed; use one from registry.example/ [acme]" in stderr

    def test_a_run_leaves_a_line_of_audit_and_a_refused_one_nothing(self, sandbox):
        options = {"acme_audit": "audit.jsonl"}
        sandbox.target("here", {"backend": "local", "plugins": ["acme"], "options": options})
        sandbox.recipe(run="true", labels=LABELS, env={"ACME_MIN_FREE_MIB": "1"})
        sandbox.cli("run", "-t", "here", "--image", "other.example/a", code=2)
        done = json.loads(sandbox.cli("run", "-t", "here", "--json", code=0).stdout)
        line = json.loads((sandbox.root / "audit.jsonl").read_text())
        assert (line["id"], line["labels"]) == (done["id"], LABELS)
        assert len(list(sandbox.state.glob("runs/*.json"))) == 1


class TestMachine:
    @pytest.fixture(autouse=True)
    def _recipe(self, sandbox, install):
        install("nimbus")
        sandbox.recipe(nodes=18, run="true")

    def test_pods_claim_a_compute_domain_and_the_devices(self, sandbox):
        objects = rendered(sandbox, "-b", "nimbus")
        channel = objects["ComputeDomain"]["spec"]["channel"]["resourceClaimTemplate"]["name"]
        job = objects["JobSet"]["spec"]["replicatedJobs"][0]["template"]
        pod = job["spec"]["template"]["spec"]
        (claim,) = pod["resourceClaims"]
        resources = pod["containers"][0]["resources"]
        assert claim["resourceClaimTemplateName"] == channel
        assert resources["claims"] == [{"name": claim["name"]}]
        assert resources["limits"] == {"nvidia.com/gpu": 4, "nimbus.example/ib": 4}
        assert pod["nodeSelector"] == {"node.kubernetes.io/instance-type": "gb200-4g"}

    def test_another_backend_can_use_the_machine_and_gets_its_hooks(self, sandbox):
        flags = ["-b", "kubeflow", "-o", "machine=nimbus-gb200"]
        assert {"TrainJob", "ComputeDomain"} <= rendered(sandbox, *flags).keys()
        stdout = sandbox.cli("plan", "--image", "registry.example/train:1", *flags, code=0).stdout
        assert "mlx5_ib" in stdout
        assert "check.fabric" in stdout

    def test_slurm_is_refused(self, sandbox):
        done = sandbox.cli("render", "-b", "slurm", "-o", "machine=nimbus-gb200", code=2)
        assert "cannot run under the scheduler 'slurm'" in done.stderr
