"""`trainctl usage` adds up what runs have used, and says what it does not know."""

import csv
import json
import shutil

import pytest

import trainctl

STEPS = 'for i in 1 2 3; do echo "step $i loss 0.5"; sleep 0.1; done'
FORMULA = '=HYPERLINK("x");=1'


def rows(sandbox, *flags):
    found = json.loads(sandbox.cli("usage", "--json", *flags, code=0).stdout)
    return {row["group"]: row for row in found}


def test_hours_goodput_and_failures_are_the_reports_and_labels_stay_text(sandbox, caplog):
    devices = sandbox.root / "devices" / "dev"
    devices.mkdir(parents=True)
    for number in range(4):
        (devices / f"nvidia{number}").touch()
    sandbox.env.update(CUDA_VISIBLE_DEVICES="0,1,2,3", TRAINCTL_DEVICE_ROOT=str(devices.parent))
    keys = {"run": f"{STEPS}; exit 3", "nodes": 2, "procs_per_node": 1, "restarts": 1}
    sandbox.recipe(**keys, labels={"team": FORMULA})
    sandbox.cli("run", "-o", "gpus_per_node=2", code=3)
    report = json.loads(sandbox.cli("report", "--json", code=0).stdout)
    other = trainctl.submit(
        trainctl.plan(trainctl.Recipe({"run": "true"}), options={"gpus_per_node": 0})
    )
    other.wait()

    failed, plain = trainctl.usage("label:team")
    hours = 2 * (sum(report["seconds"].values()) - report["seconds"]["queued"]) / 3600
    assert (failed.group, failed.runs, failed.failures, failed.failed_runs) == (FORMULA, 1, 2, 1)
    assert (failed.node_hours, failed.accelerator_hours) == pytest.approx((hours, 2 * hours))
    assert failed.goodput == pytest.approx(report["goodput"]) and failed.goodput > 0
    assert (plain.group, plain.goodput, plain.accelerator_hours) == (None, None, 0)
    (host,) = trainctl.usage("host")
    assert (host.group, host.runs, host.failures) == (other.status().hosts[0], 2, 2)
    assert host.node_hours == pytest.approx(hours + plain.node_hours)

    text = sandbox.cli("usage", "--by", "label:team", "--state", "failed", "--csv", code=0).stdout
    assert [row["group"] for row in csv.DictReader(text.splitlines())] == [f"'{FORMULA}"]
    with pytest.raises(trainctl.UsageError, match="label:KEY"):
        trainctl.usage("label:")

    assert not caplog.text
    shutil.rmtree(sandbox.state / "local" / other.id)
    shutil.rmtree(other.info.output_dir)
    (row,) = trainctl.usage(state="succeeded")
    assert row.incomplete == 1 and row.node_hours > 0
    assert f"run {other.id}: its hours are counted from its start to its end" in caplog.text


@pytest.mark.examples
def test_a_hold_and_its_runs_are_counted_once(sandbox):
    sandbox.recipe(run=f"{STEPS}; exit 3")
    held = sandbox.cli("hold", "--for", "10m", "--set", "labels.kind=hold", code=0).stdout.strip()
    sandbox.cli("run", "--in", held, "--set", "labels.kind=guest", code=3)
    sandbox.cli("cancel", held, code=0)
    sandbox.wait(held)
    kinds = rows(sandbox, "--by", "label:kind")
    (total,) = rows(sandbox).values()
    assert kinds["guest"]["node_hours"] == 0 and kinds["guest"]["goodput"] > 0
    assert (total["node_hours"], total["failures"]) == (kinds["hold"]["node_hours"], 1)
    (alone,) = rows(sandbox, "--label", "kind=guest").values()
    assert 0 < alone["node_hours"] < total["node_hours"]
