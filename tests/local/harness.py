import os
import shlex
import sys
from pathlib import Path

from trainctl.testing import Harness, eventually


class LocalHarness(Harness):
    def __init__(self, sandbox):
        super().__init__(sandbox, {"backend": "local"})
        self._group = None

    def delay_leader(self, seconds):
        self._before_agents(f'case " $* " in *" --node 0 "*) sleep {seconds};; esac')

    def limit_memory(self, megabytes):
        """One control group for all nodes. It needs root, and cgroup v1 as the labs do."""
        own = next(
            row for row in Path("/proc/self/cgroup").read_text().split() if ":memory:" in row
        )
        root = Path("/sys/fs/cgroup/memory")
        parent = root / own.split(":", 2)[2].lstrip("/")
        self._group = (parent if parent.exists() else root) / f"trainctl-test-{os.urandom(4).hex()}"
        self._group.mkdir()
        (self._group / "memory.limit_in_bytes").write_text(f"{megabytes}M")
        (self._group / "memory.swappiness").write_text("0")
        self._before_agents(f'case " $* " in *" --node "*) echo $$ > {self._group}/tasks;; esac')

    def close(self):
        if self._group:
            self.sandbox.close()
            eventually(lambda: not (self._group / "tasks").read_text(), "the group to empty")
            self._group.rmdir()

    def _before_agents(self, script):
        """The client is told that its interpreter is a script, which the agents then get."""
        python = self.sandbox.root / "python"
        python.write_text(f'#!/bin/bash\n{script}\nexec {shlex.quote(sys.executable)} "$@"\n')
        python.chmod(0o755)
        site = self.sandbox.root / "site"
        site.mkdir()
        (site / "sitecustomize.py").write_text(f"import sys; sys.executable = {str(python)!r}\n")
        self.sandbox.env["PYTHONPATH"] = os.fspath(site)
