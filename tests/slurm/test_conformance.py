import shutil
from pathlib import Path

import pytest

from trainctl.testing import Conformance

pytestmark = pytest.mark.cluster


SHELLS = ("bash", "tcsh", "zsh")


class TestSlurm(Conformance):
    """As an ordinary user, through ssh. The tests take the lab's login shells in turn."""

    @pytest.fixture
    def harness(self, harness, request):
        turn = dir(Conformance).index(request.node.originalname)
        harness.as_user(SHELLS[turn % len(SHELLS)])
        return harness


def test_tiny_gpt_ends_with_the_same_loss_as_on_local(harness, tiny_gpt_loss):
    example = Path(__file__).parents[2] / "examples" / "tiny-gpt"
    shutil.copytree(example, harness.sandbox.project, dirs_exist_ok=True)
    assert f"final loss {tiny_gpt_loss}\n" in harness.run(code=0).stdout
    run_id = harness.sandbox.status()["id"]
    assert len(harness.hosts(run_id)) == 2
