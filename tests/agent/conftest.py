"""Real agents, started as a scheduler would start them."""

import json
import subprocess
import sys

import pytest

import trainctl
from trainctl.testing import Harness, eventually


class Agents:
    def __init__(self, sandbox):
        self.harness = Harness(sandbox, {"backend": "local"})
        self.shared = self.harness.shared
        self.folder = sandbox.root / "agents"
        self.folder.mkdir()
        self.python = sys.executable
        self._sandbox = sandbox
        self._started = []

    def plan(self, **keys):
        self._plan = trainctl.plan(trainctl.Recipe(keys), target="under-test")
        (self.folder / "plan.json").write_text(self._plan.to_json())
        (self.folder / "secrets.json").write_text(json.dumps({"TRAINCTL_TOKEN": "t" * 32}))
        return self._plan

    def start(self, node, *flags, **popen):
        values = {
            "plan": self.folder / "plan.json",
            "blobs": self._plan.agent.path.parent,
            "secrets": self.folder / "secrets.json",
            "node": node,
            "leader": "127.0.0.1",
            "work": self.folder / f"work{node}",
            "spool": self.folder / "spool",
            "stop-file": self.folder / "stop",
        }
        command = [self.python, *trainctl.AGENT_PYTHON_FLAGS, self._plan.agent.path, "run"]
        command += [f"--{name}={value}" for name, value in values.items()]
        process = subprocess.Popen([*command, "--loopback", *flags], env=self._sandbox.env, **popen)
        self._started.append(process)
        return process

    def events(self, kind):
        events = trainctl.read_events(trainctl.SpoolFolder(self.folder / "spool"))
        return [event for event in events if event["type"] == kind]

    def log(self):
        return b"".join(trainctl.SpoolReader(trainctl.SpoolFolder(self.folder / "spool")).drain())

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        eventually(lambda: not self.harness.processes(), "the job's processes to end")


@pytest.fixture
def agents(sandbox):
    started = Agents(sandbox)
    yield started
    started.close()
