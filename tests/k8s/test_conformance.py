import os

import pytest

from k8s.harness import SCHEDULERS
from trainctl.testing import Conformance
from trainctl.testing.around_runs import AroundRuns
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import printed

pytestmark = pytest.mark.cluster

WAYS_IN = [name for name in vars(AroundRuns) if name.startswith("test_")]


@pytest.fixture
def harness(cluster, scheduler, request):
    """All schedulers share the way into a pod, so its tests take them in turn."""
    name = request.node.originalname
    is_sampled = name in WAYS_IN and not os.environ.get("EVERY_SCHEDULER")
    if is_sampled and scheduler != SCHEDULERS[WAYS_IN.index(name) % len(SCHEDULERS)]:
        pytest.skip("another scheduler has its turn; set EVERY_SCHEDULER=1")
    return cluster(scheduler)


class TestKubernetes(Conformance):
    pass


def test_a_hold_takes_large_code_with_no_claim_and_no_storage(cluster):
    box = cluster(storage=False, mounted=False).sandbox
    (box.project / "large").write_bytes(os.urandom(5_000_000))
    box.recipe(nodes=2, run='wc -c < large; cp large "$TRAINCTL_OUTPUT_DIR"')
    assert "workdir_claim" in box.cli("run", "-t", TARGET, code=2).stderr
    hold = box.cli("hold", "-t", TARGET, "--for", "20m", code=0).stdout.strip()
    stdout = box.cli("run", "--in", hold, code=0).stdout
    assert printed(stdout, 0) == printed(stdout, 1) == ["5000000"]
    box.cli("cp", ":large", box.root / "copy", code=0)
    assert (box.root / "copy").read_bytes() == (box.project / "large").read_bytes()
    box.cli("cancel", hold, code=0)
