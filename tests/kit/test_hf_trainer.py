"""Steps, a hang and goodput, from what Hugging Face's real Trainer prints."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.examples


def test_endless_evaluation_is_a_hang_and_the_restart_repeats_steps(sandbox, libraries):
    sandbox.write("train.py", Path(__file__).with_name("hf_trainer.py").read_text())
    sandbox.recipe(run=["python", "train.py"], restarts=1, progress={"timeout": "8s"})
    sandbox.cli("run", code=0, timeout=280)

    status = sandbox.status()
    assert status["step"] == 20  # The evaluation that follows has a bar of 30.
    assert "no worker printed a new step for 8s after step 12" in status["failures"][0]["message"]
    report = json.loads(sandbox.cli("report", "--json", code=0).stdout)
    assert min(report["seconds"][use] for use in ("training", "repeated", "detection")) > 0
    assert [row["kind"] for row in report["lost_by_cause"]] == ["hang"]
    assert Path(report["path"]).read_text().count("<polyline") == 2
