import os

import pytest

from k8s.harness import SCHEDULERS
from trainctl.testing import Conformance
from trainctl.testing.around_runs import AroundRuns
from trainctl.testing.harness import TARGET
from trainctl.testing.scripts import printed

pytestmark = pytest.mark.cluster

WAYS_IN = [name for name in vars(AroundRuns) if name.startswith("test_")]
OTHERS = [name for name in vars(Conformance) if name.startswith("test_")]
OF_CONTROLLERS = (
    "test_the_failing_rank_sets_the_result_and_nothing_is_left",
    "test_a_late_failure_after_node_0_succeeded_fails_the_run",
    "test_workers_that_save_and_exit_0_have_not_succeeded",
    "test_a_slow_save_completes_within_the_grace",
    "test_the_others_wait_for_a_late_node_0",
    "test_cancel_leaves_no_descendant",
)
"""Their outcome depends on the controller, so they run under all."""


@pytest.fixture
def harness(cluster, scheduler, request):
    """All schedulers share one pod, so each test takes two in turn, or one for the way into it."""
    name = request.node.originalname
    tests, every = (WAYS_IN, len(SCHEDULERS)) if name in WAYS_IN else (OTHERS, 2)
    has_turn = tests.index(name) % every == SCHEDULERS.index(scheduler) % every
    if not (has_turn or name in OF_CONTROLLERS or os.environ.get("EVERY_SCHEDULER")):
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
