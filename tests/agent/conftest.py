"""Real agents, started as a scheduler would start them."""

import glob
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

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

    def plan(self, resume=None, **keys):
        self._plan = trainctl.plan(trainctl.Recipe(keys), target="under-test", output_dir=resume)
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

    def patch(self, code):
        """Have the agents run this first, to plant a fault in their own modules."""
        self.python = self.folder / "python"
        self.python.write_text(
            f"#!{sys.executable} -S\nimport os, runpy, sys\n"
            'if "run" not in sys.argv: os.execv(sys.executable, [sys.executable, *sys.argv[1:]])\n'
            'del sys.argv[: sys.argv.index("run") - 1]\n'
            f"sys.path.insert(0, sys.argv[0])\n{code}\nrunpy.run_path(sys.argv[0])\n"
        )
        self.python.chmod(0o755)

    def events(self, kind):
        events = trainctl.read_events(trainctl.SpoolFolder(self.folder / "spool"))
        return [event for event in events if event["type"] == kind]

    def history(self, kind):
        folder = trainctl.RunFolder(self._plan.output_dir, self._plan.run_id).history
        return [e for e in trainctl.read_events(trainctl.SpoolFolder(folder)) if e["type"] == kind]

    def log(self):
        return b"".join(trainctl.SpoolReader(trainctl.SpoolFolder(self.folder / "spool")).drain())

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()
        eventually(lambda: not self.harness.processes(), "the job's processes to end")


@pytest.fixture
def python_3_8():
    pyenv = os.environ.get("PYENV_ROOT", "") or Path(sys.base_prefix).parent.parent
    for path in (*glob.glob(f"{pyenv}/versions/3.8*/bin/python3.8"), shutil.which("python3.8")):
        if path and not subprocess.run([path, "-V"], capture_output=True).returncode:
            return path
    return pytest.skip("no Python 3.8 on this machine")


@pytest.fixture
def agents(sandbox):
    started = Agents(sandbox)
    yield started
    started.close()
