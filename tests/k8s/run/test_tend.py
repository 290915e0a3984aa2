"""Who may end a job that cannot go on."""

import pytest

from k8s.harness import TARGET, TOPS
from trainctl.testing import eventually

pytestmark = pytest.mark.cluster


def test_only_its_owners_question_about_it_ends_a_stuck_job(cluster, scheduler):
    harness = cluster(scheduler, image_pull_policy="Never")
    box = harness.sandbox
    box.recipe(run="true", image="registry.invalid/absent:1")
    run = harness.launch()

    def written():
        items = harness.objects(f"{TOPS},configmaps,secrets")
        return [(item["metadata"].get("annotations"), item.get("spec")) for item in items]

    def is_stuck():
        return any("ErrImageNeverPull" in str(pod["status"]) for pod in harness.pods(run.id))

    eventually(is_stuck, "the image to be missed")
    before = written()
    assert run.id in box.cli("ls", code=0).stdout
    box.env["TRAINCTL_HOME"] = str(box.root / "colleague")
    assert run.id in box.cli("ls", "-t", TARGET, code=0).stdout
    assert "`trainctl cancel`" in box.status("-t", TARGET, run.id)["reason"]
    for command in ("why", "logs"):
        box.cli(command, "-t", TARGET, run.id, code=0)
    assert written() == before
    host = harness.pods(run.id)[0]["spec"]["nodeName"]
    failure = run.wait(200).failure
    assert (failure.kind, failure.host) == ("image", host)
