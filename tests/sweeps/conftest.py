import pytest

from k8s.harness import KubernetesHarness
from lab.k8s_fixtures import *  # noqa: F403
from lab.slurm_fixtures import *  # noqa: F403
from local.harness import LocalHarness
from slurm.harness import SlurmHarness

# A run notes when it starts and ends, waits until it is let go, and exits with its argument.
GATED = """\
echo "+$1" >> "$SHARED/order"; touch "$SHARED/started-$1"
until [ -e "$SHARED/go-$1" ] || [ -e "$SHARED/go" ]; do sleep 0.1; done
echo "$1" > "$TRAINCTL_OUTPUT_DIR/made"
[ -z "$TRAINCTL_AFTER_OUTPUT_DIR" ] || cp "$TRAINCTL_AFTER_OUTPUT_DIR/made" "$SHARED/read-$1"
echo "-$1" >> "$SHARED/order"
exit "${2:-0}"
"""


@pytest.fixture
def harness(request, sandbox, monkeypatch):
    """On `local`, or on the scheduler that the test names. Its recipe runs `GATED`."""
    sandbox.write("gated.sh", GATED)
    sandbox.recipe(run=["bash", "gated.sh"])
    kind = getattr(request, "param", "local")
    if kind == "local":
        yield LocalHarness(sandbox)
    elif kind == "k8s":
        yield KubernetesHarness(sandbox, request.getfixturevalue("k8s_namespace"))
    else:
        made = SlurmHarness(sandbox, request.getfixturevalue("slurm_lab"), cpus_per_node=1)
        if kind == "ssh":
            made.through_ssh()
        monkeypatch.setenv("PATH", sandbox.env["PATH"])  # The API must find the lab's Slurm too.
        yield made
        made.close()
