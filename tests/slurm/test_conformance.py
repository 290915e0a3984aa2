import shutil
from pathlib import Path

import pytest

from trainctl.testing import Conformance

pytestmark = pytest.mark.cluster


class TestSlurm(Conformance):
    pass


def test_tiny_gpt_ends_with_the_same_loss_as_on_local(harness, tiny_gpt_loss):
    example = Path(__file__).parents[2] / "examples" / "tiny-gpt"
    shutil.copytree(example, harness.sandbox.project, dirs_exist_ok=True)
    assert f"final loss {tiny_gpt_loss}\n" in harness.run(code=0).stdout
    run_id = harness.sandbox.status()["id"]
    assert len(harness.hosts(run_id)) == 2
