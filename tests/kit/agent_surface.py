"""What a scheduler may rely on in the agent, as seen from outside by running its zipapp."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import trainctl
from trainctl.testing import eventually
from trainctl.testing.sandboxes import PATIENCE

_HELD = 'echo "step 1 loss 2.5"; touch "$FOLDER/ready$RANK"; sleep 3600'


class Agents:
    """The agents of one job, started as docs/plugins.md tells a scheduler to."""

    def __init__(self, sandbox, name, **keys):
        self.folder = sandbox.root / "agents" / name
        self.folder.mkdir(parents=True)
        sandbox.recipe(**{"run": _HELD, "env": {"FOLDER": str(self.folder)}, **keys})
        self.plan = trainctl.plan(trainctl.load_recipe(sandbox.project / "trainctl.yaml"))
        self.program = [sys.executable, *trainctl.AGENT_PYTHON_FLAGS, self.plan.agent.path]
        self.processes = []
        (self.folder / "plan").write_text(self.plan.to_json())
        (self.folder / "secrets").write_text(json.dumps({"TRAINCTL_TOKEN": "0" * 64}))

    def start(self):
        for node in range(self.plan.job.nodes):
            flags = [f"--{name}={self.folder / name}" for name in ("plan", "secrets", "spool")]
            flags += [f"--blobs={self.plan.agent.path.parent}", f"--stop-file={self.folder}/stop"]
            flags += [f"--node={node}", f"--work={self.folder}/work{node}"]
            flags += [f"--outcome-file={self.folder}/outcome{node}"]
            flags += ["--leader=127.0.0.1", "--loopback"]
            command = [*self.program, "run", *flags]
            self.processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))

    def await_workers(self):
        ready = [self.folder / f"ready{rank}" for rank in range(self.plan.world_size)]
        eventually(lambda: all(path.exists() for path in ready), "the workers")

    def events(self):
        return trainctl.read_events(trainctl.SpoolFolder(self.folder / "spool"))

    def ending(self):
        """Node 0's exit code, and its verdict in words."""
        words = [f"exits {self.processes[0].wait(PATIENCE)}"]
        for event in self.events():
            if (event["type"], event["node"]) == ("verdict", 0):
                words.append(event["state"])
                if event["failure"]:
                    words.append(event["failure"]["kind"])
        return ", ".join(words)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


def _left_alone(agents):
    agents.start()


def _with_no_token(agents):
    (agents.folder / "secrets").write_text("{}")
    agents.start()


def _told(text):
    def tell(agents):
        agents.start()
        agents.await_workers()
        (agents.folder / "stop").write_text(f"{text}\n")

    return tell


def _told_after_progress(agents):
    """The one case that lasts until that event, which the others see only by chance."""
    agents.start()
    eventually(lambda: "progress" in [event["type"] for event in agents.events()], "progress")
    (agents.folder / "stop").write_text("cancelled\n")


def _sent(number):
    def send(agents):
        agents.start()
        agents.await_workers()
        agents.processes[0].send_signal(number)

    return send


def _with_its_child_killed(agents):
    agents.start()
    agents.await_workers()
    pid = agents.processes[0].pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    os.kill(int(children[0]), signal.SIGKILL)


_STUBBORN = {"run": f'trap "" TERM; {_HELD}', "stop": {"grace": "1h"}}
_CASES = {
    "after a success": (_left_alone, {"run": "touch stray", "setup": ["true"]}),
    "after a worker's exit 3": (_left_alone, {"run": "exit 3", "restarts": 1}),
    "after a worker's exit 143": (_left_alone, {"run": "exit 143"}),
    "after a step's exit 4": (_left_alone, {"setup": ["exit 4"]}),
    "at its time limit": (_left_alone, {"time_limit": "1s"}),
    "that cannot start": (_with_no_token, {}),
    "told cancelled": (_told_after_progress, {}),
    "told cancelled and kill": (_told("cancelled\nkill"), _STUBBORN),
    "told time_limit": (_told("time_limit"), {}),
    "told preempted": (_told("preempted"), {}),
    "told preempted with no requeues left": (_told("preempted"), {"requeues": 0}),
    "told node_lost N": (_told("node_lost 1"), {"nodes": 2}),
    "killed": (_with_its_child_killed, {}),
    "sent TERM": (_sent(signal.SIGTERM), {}),
    "sent INT": (_sent(signal.SIGINT), {}),
    "sent HUP": (_sent(signal.SIGHUP), {}),
}


def agent_lines(sandbox):
    """The process's own environment must be the sandbox's."""
    jobs = {
        case: Agents(sandbox, str(number), **keys)
        for number, (case, (_, keys)) in enumerate(_CASES.items())
    }

    def ending(case):
        try:
            _CASES[case][0](jobs[case])
            lines = [f"agent {case}: {jobs[case].ending()}"]
            if (outcome := jobs[case].folder / "outcome0").exists():
                lines.append(f"agent {case}: its outcome is {outcome.read_text().strip()}")
            return lines
        finally:
            jobs[case].close()

    with ThreadPoolExecutor(4) as pool:
        yield from itertools.chain.from_iterable(pool.map(ending, _CASES))
    for agents in jobs.values():
        for event in agents.events():
            yield from _event_lines(event)
    yield from _command_lines(jobs["after a success"].program)


def _event_lines(event):
    title = f"event {event['type']}"
    yield f"{title} v = {event['v']}"
    for name, value in event.items():
        yield f"{title} {name}"
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield from (f"{title} {name}.{inner}" for inner in item)
    if event["type"] == "phase":
        yield f"{title} phase = {event['phase']}"


def _command_lines(program):
    bad = subprocess.run([*program, "run", "--no-such-flag"], capture_output=True)
    yield f"agent with a bad command line: exits {bad.returncode}"
    for command in ("run", "exec"):
        text = subprocess.check_output([*program, command, "--help"], text=True)
        flags = re.findall(r"(\[?)(--[\w-]+)(\s+[A-Z])?", text.partition("\n\n")[0])
        for _, flag, value in flags:
            yield f"agent {command} {flag}{' VALUE' * bool(value)}"
        demanded = sorted(flag for optional, flag, _ in flags if not optional)
        yield f"agent {command} demands {', '.join(demanded)}"
