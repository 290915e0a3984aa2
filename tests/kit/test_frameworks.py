"""The examples for other frameworks, as they are, on two `local` nodes."""

import re
from pathlib import Path

import pytest

from kit.places import EXAMPLES

pytestmark = pytest.mark.examples


@pytest.mark.parametrize(
    ("name", "saved"),
    [("accelerate", "model.safetensors"), ("lightning", "checkpoints/*.ckpt"), ("jax", None)],
)
def test_two_nodes_train_one_model(sandbox, libraries, name, saved):
    stdout = sandbox.cli("run", EXAMPLES / name / "trainctl.yaml", code=0, timeout=280).stdout

    # Each rank has other data, so only shared gradients give both the same slope.
    first, second = re.findall(r"(?m)^\[\w+ \d\] ranks (\[.*\]) slope (\S+)$", stdout)
    assert first == second
    assert first[0] == "[0, 1]"
    assert float(first[1]) == pytest.approx(3, abs=0.1)
    if saved:
        assert list(Path(sandbox.status()["output_dir"]).glob(saved))
