"""The program that starts the agent where a controller restarts whatever fails."""

import subprocess
import sys

import pytest

from trainctl import Outcome
from trainctl_k8s.in_pod import restarts


@pytest.mark.parametrize("outcome", [None, *Outcome])
def test_the_agent_starts_again_only_if_it_asked_to_or_was_killed(tmp_path, outcome):
    (tmp_path / "spool").mkdir()
    (tmp_path / "spool/node0-1.events").write_text("x" * 5000 + "\nthe verdict\n")
    if outcome:
        (tmp_path / "outcome").write_text(f"{outcome.value}\n")
    agent = ["-c", "raise SystemExit(7)", "--node", "0", "--work", "."]
    agent += ["--outcome-file", "outcome", "--verdict-file", "message"]
    done = subprocess.run([sys.executable, restarts.__file__, "starts", "3", *agent], cwd=tmp_path)
    if outcome in (None, Outcome.PREEMPTED, Outcome.NODE_LOST):
        assert done.returncode == 7
    else:
        assert done.returncode == (0 if outcome is Outcome.SUCCEEDED else 125)
        assert (tmp_path / "message").read_text() == "the verdict\n"
