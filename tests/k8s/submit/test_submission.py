"""What is sent, and what is only shown."""

import os
import zipfile

import attrs
import pytest

import trainctl
from k8s.harness import TARGET, TOPS
from trainctl.snapshot.store import store_bytes
from trainctl.testing import eventually

pytestmark = pytest.mark.cluster


def test_a_rendered_manifest_fails_and_says_that_it_is_for_reading(cluster, scheduler):
    harness = cluster(scheduler)
    box = harness.sandbox
    box.recipe(run="exit 3")
    text = box.cli("render", "-t", TARGET, code=0).stdout
    harness.namespace.kubectl("apply", "--filename=-", stdin=text)

    def ended():
        tops = [top for top in harness.objects(TOPS) if "ownerReferences" not in top["metadata"]]
        conditions = tops[0].get("status", {}).get("conditions", ())
        kinds = {one["type"] for one in conditions if one["status"] == "True"}
        return kinds & {"Failed", "Complete", "Completed", "Succeeded"}

    assert eventually(ended, "the controller to give up") == {"Failed"}
    (pod,) = harness.objects("pods")
    assert "is for reading" in harness.namespace.kubectl("logs", pod["metadata"]["name"])
    status = box.status("-t", TARGET, pod["metadata"]["labels"]["trainctl/run"])
    assert (status["state"], status["exit_code"]) == ("failed", 125)
    assert "is for reading" in status["failure"]["message"]


@pytest.mark.parametrize("scheduler", ["job", "pytorchjob"])
def test_700_kib_of_code_travel_inline_however_the_agent_grows(cluster, scheduler):
    harness = cluster(scheduler, storage=False)
    box = harness.sandbox
    (box.project / "table.bin").write_bytes(os.urandom(700 << 10))
    box.recipe(run=f'[ "$(wc -c < table.bin)" = {700 << 10} ]')
    plan = trainctl.plan(trainctl.load_recipe(), target=TARGET)
    grown = box.root / "grown.pyz"
    grown.write_bytes(plan.agent.path.read_bytes())
    with zipfile.ZipFile(grown, "a") as archive:
        archive.writestr("ballast", os.urandom((900 << 10) - plan.agent.size))
    run = trainctl.submit(attrs.evolve(plan, agent=store_bytes(grown.read_bytes(), box.root)))
    assert run.wait(200).state == "succeeded"
    assert len(harness.objects("configmaps")) == 2
    harness.namespace.kubectl("delete", TOPS, "--all")
    eventually(lambda: not harness.objects(), "nothing to be left")
