"""A private place to use the real command line."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

T = TypeVar("T")

PATIENCE = 180.0
"""Seconds. Long, so that a loaded machine fails no test."""

# Each could hide a fault, or lead a default to a real cluster.
_CLEARED = (
    "KUBERNETES_",
    "PYTHONUNBUFFERED",
    "PYTHONDONTWRITEBYTECODE",
    "TRAINCTL_",
    "SLURM_",
    "SBATCH_",
    "GIT_",
    "XDG_",
    "SSH_AUTH_SOCK",
)


def eventually(check: Callable[[], T | None], what: str, timeout: float = PATIENCE) -> T:
    """Ask until the answer is true, and return it."""
    deadline, pause = time.monotonic() + timeout, 0.05
    while not (answer := check()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g}s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 1.0)
    return answer


class Sandbox:
    """A project folder with a home, state folder, targets file and KUBECONFIG of its own."""

    def __init__(self, root: Path, environ: Mapping[str, str]) -> None:
        self.root = root
        self.project = root / "project"
        self.home = root / "home"
        self.state = root / "state"
        self.targets = root / "targets.yaml"
        self.python = sys.executable
        for folder in (self.project, self.home):
            folder.mkdir(parents=True, exist_ok=True)
        self.targets.write_text("{}\n")
        self.env = {name: text for name, text in environ.items() if not name.startswith(_CLEARED)}
        self.env.update(
            HOME=str(self.home),
            TRAINCTL_HOME=str(self.state),
            TRAINCTL_TARGETS=str(self.targets),
            KUBECONFIG=str(root / "kubeconfig"),
            PATH=os.path.dirname(sys.executable) + os.pathsep + environ.get("PATH", os.defpath),
            GIT_CONFIG_NOSYSTEM="1",
        )
        self._started: list[subprocess.Popen[str]] = []

    def write(self, name: str, text: str, *, executable: bool = False) -> Path:
        """Write a file of the project."""
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if executable:
            path.chmod(0o755)
        return path

    def recipe(self, **keys: Any) -> Path:
        return self.write("trainctl.yaml", yaml.safe_dump(keys, sort_keys=False))

    def target(self, name: str, keys: Mapping[str, Any]) -> None:
        """Add a target, or replace it."""
        targets = yaml.safe_load(self.targets.read_text())
        self.targets.write_text(yaml.safe_dump({**targets, name: dict(keys)}, sort_keys=False))

    def git(self, *args: str, folder: Path | None = None) -> str:
        settings = (
            "user.name=test",
            "user.email=test@example.invalid",
            "protocol.file.allow=always",
        )
        command = ["git", *(word for text in settings for word in ("-c", text)), *args]
        return subprocess.run(
            command,
            cwd=folder or self.project,
            env=self.env,
            check=True,
            capture_output=True,
            text=True,
        ).stdout

    def start(self, *args: object, **popen: Any) -> subprocess.Popen[str]:
        """Start `trainctl ARGS` in the project, by default with its output piped."""
        settings = {
            "cwd": self.project,
            "env": self.env,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "encoding": "utf-8",
            "errors": "surrogateescape",
            **popen,
        }
        process = subprocess.Popen([self.python, "-m", "trainctl", *map(str, args)], **settings)
        self._started.append(process)
        return process

    def cli(
        self, *args: object, code: int | None = None, timeout: float = PATIENCE, **popen: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run `trainctl ARGS` to its end. With `code`, any other exit code fails the test."""
        process = self.start(*args, **popen)
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.kill()
            out, err = process.communicate()
            raise AssertionError(f"{args} did not end in {timeout:g}s:\n{out}\n{err}") from None
        if code is not None and process.returncode != code:
            raise AssertionError(f"{args} exited {process.returncode}, not {code}:\n{out}\n{err}")
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def status(self, *run_id: str) -> dict[str, Any]:
        """`status --json` of a run, by default the newest."""
        return dict(json.loads(self.cli("status", "--json", *run_id).stdout))

    def wait(self, *run_id: str) -> dict[str, Any]:
        """Follow a run to its end, and give its status."""
        self.cli("logs", "-f", *run_id)
        return self.status(*run_id)

    def close(self) -> None:
        """End the clients that it started, and the runs that a failed test left."""
        for process in self._started:
            process.kill()
            process.wait()
            for stream in (process.stdin, process.stdout, process.stderr):
                if stream:
                    with contextlib.suppress(OSError):
                        stream.close()
        for run_id in self._unfinished():
            self.cli("cancel", "--force", run_id)

    def _unfinished(self) -> list[str]:
        unfinished = []
        for path in self.state.glob("runs/*.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                record = json.loads(path.read_text())
                if record["result"] is None:
                    unfinished.append(record["info"]["id"])
        return unfinished
