import pytest

from k8s.rendering import request_for
from trainctl import TrainctlError
from trainctl.registry import Registry
from trainctl_k8s.run.address import Address

FIRST_RELEASE = {
    "context": "lab",
    "server": "https://127.0.0.1:6443",
    "namespace": "research",
    "name": "gpt-k3x9",
    "run_id": "k3x9",
    "nodes": 2,
    "requeues": 3,
    "gang_restarts": False,
    "stuck_timeout": 120,
    "start_timeout": 1800.0,
    "parts": [["v1", "Secret", "secrets", "gpt-k3x9"]],
    "artifacts": None,
    "mover": None,
}


def test_refs_of_earlier_and_later_releases_open():
    assert Address.of(FIRST_RELEASE) == Address.of({**FIRST_RELEASE, "yet_to_come": 1})


@pytest.mark.parametrize("field", FIRST_RELEASE)
def test_a_damaged_ref_names_its_field(sandbox, field):
    scheduler = Registry().scheduler("job")
    lacking = {name: value for name, value in FIRST_RELEASE.items() if name != field}
    for ref in (lacking, {**lacking, field: [["?"]]}, {**lacking, field: {"spec": 1}}):
        with pytest.raises(TrainctlError, match=f"damaged.*`{field}`"):
            scheduler.observe(ref)


def test_a_long_command_does_not_overflow_the_annotation(sandbox):
    top = request_for(run=["echo", *["x" * 100_000] * 3]).data.workload.top
    assert len(str(top["metadata"]["annotations"])) < 256 << 10
