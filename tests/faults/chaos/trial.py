"""Running one case: submit the job, throw its faults, and judge what came of them."""

import base64
import contextlib
import json
import secrets
import shutil
import signal
import time
from pathlib import Path

from faults.chaos import faults, oracle
from faults.chaos.cases import CANCELS, ENDS_ATTEMPT, LOSSES
from faults.chaos.journal import (
    REPORTED,
    Journal,
    Line,
    is_finalizing,
    last_attempt,
    select,
    world_size,
)
from faults.chaos.oracle import Ending, Strike
from faults.chaos.processes import (
    JobProcess,
    is_frozen,
    job_processes,
    parent,
    pids_of,
    send,
    supervisors,
)
from trainctl.testing.harness import TARGET

PATIENCE = 150
"""Seconds. A Job's controller waits 10, 20 and then 40 before it replaces a pod."""
_HOLDS = {
    "submission": ["setup"],
    "setup": ["setup"],
    "train": ["train"],
    "stop": ["train", "stop"],
    "restart": ["train"],
    "finalize": ["finalize"],
}


def _wait(check, seconds=PATIENCE, pause=0.05):
    """Unlike `eventually` it keeps its pace, as moments are short, and it raises nothing."""
    deadline = time.monotonic() + seconds
    while not (answer := check()) and time.monotonic() < deadline:
        time.sleep(pause)
    return answer


class Trial:
    """One case on one harness. After `run`, `strikes` and `problems` say how it went."""

    def __init__(self, case, harness):
        self.case, self.harness = case, harness
        self.journal = Journal(harness.shared / "journal")
        self.strikes, self.problems, self.frozen = [], [], []
        self.run_id = self.client = self.ending = None
        self._box = harness.sandbox
        self._secret = self._box.env["CHAOS_SECRET"] = f"hf_{secrets.token_hex(12)}"
        self._record = None
        self._is_first_client = True
        self._doomed = []
        self._lost = None

    def run(self):
        try:
            self._hold_for(self.case.faults)
            self._submit()
            for number, fault in enumerate(self.case.faults):
                self._throw(fault, self.case.faults[number + 1 :])
            self._judge()
        finally:
            self.keep("journal", (self.harness.shared / "journal").read_text())
            self._end_processes()

    def describe(self):
        case = self.case
        job = f"{case.nodes}x{case.procs_per_node} workers"
        job += f", spares {case.spares}, min_nodes {case.min_nodes}" * case.elastic
        budget = f"restarts {case.restarts}, requeues {case.requeues}"
        struck = ", ".join(f"{s.name}({s.node}) at {s.moment}" for s in self.strikes)
        head = f"case {case.seed} on {case.scheduler}, {job}, {budget}: {struck or 'no fault'}"
        return "\n  ".join([head, *(self.problems or [str(self.ending)])])

    def keep(self, name, text):
        """Add to a file of evidence, which is searched for the secret too."""
        with open(self._box.root / f"{name}.txt", "a") as file:
            file.write(text)

    def is_submitting(self):
        """It also keeps the record as it was before it had a result."""
        for path in self._box.state.glob("runs/[0-9]*.json"):
            record = json.loads(path.read_text())
            self.run_id = record["info"]["id"]
            if not (record["result"] and self._record):
                self._record = path.name, {**record, "result": None}
            return self._is_first_client and bool(record["submission"])
        return True

    def follow_again(self):
        self.is_submitting()
        self._is_first_client = False
        self._start_client("logs", "-f", self.run_id)

    def _start_client(self, *args):
        root = self._box.root
        with open(root / "client-out.txt", "a") as out, open(root / "client-err.txt", "a") as err:
            self.client = self._box.start(*args, stdout=out, stderr=err)

    def _submit(self):
        case = self.case
        shutil.copy(Path(__file__).with_name("job.py"), self._box.project)
        if case.on_kubernetes:
            self.harness.configure(stuck_timeout="30s")
        self._box.recipe(
            name="chaos",
            nodes=case.nodes,
            procs_per_node=case.procs_per_node,
            spares=case.spares,
            min_nodes=case.min_nodes,
            plugins=["nvidia"],  # for its rules
            restarts=case.restarts,
            requeues=case.requeues,
            node_timeout="20s" if case.elastic else "10s",
            start_timeout="90s",
            time_limit="15m",  # so that a loop that is killed leaves no job for ever
            stop={"grace": "5s"},
            secrets=["CHAOS_SECRET"],
            setup=[{"name": "setup", "run": "exec python3 -S job.py setup", "parallel": True}],
            run=["python3", "-S", "job.py", "train"],
            finalize=[{"name": "finalize", "run": "exec python3 -S job.py finalize"}],
        )
        self._start_client("run", "-t", TARGET, "--json")
        _wait(lambda: not self.is_submitting() or self.run_id or self._is_over(), pause=0.005)
        assert self.run_id, (self._box.root / "client-err.txt").read_text()

    def _is_over(self):
        return self.client.poll() is not None

    def _hold_for(self, coming):
        wanted = {name for fault in coming for name in _HOLDS[fault.moment]}
        for name in ("setup", "train", "stop", "finalize"):
            if name in wanted:
                self._hold(name)
            else:
                (self.harness.shared / f"hold-{name}").unlink(missing_ok=True)

    def _hold(self, name):
        (self.harness.shared / f"hold-{name}").touch()

    def _throw(self, fault, later):
        pause = 0.15 if fault.moment == "restart" and self._lost else 0.05  # that look costs more
        _wait(lambda: self._is_over() or self._has_come(fault.moment), pause=pause)
        if fault.races:
            self._hold_for(later)
        time.sleep(fault.delay)
        if fault.moment == "submission":
            # The client stalls, or a submission would be over before any agent could be harmed.
            self.client.send_signal(signal.SIGSTOP)
            struck = self._try_for(4, fault)
            self.client.send_signal(signal.SIGCONT)
            if not struck:
                self._try_for(30, fault)
        else:
            self._try_for(30 if fault.moment == "restart" else 0, fault)
        self._hold_for(later)

    def _try_for(self, seconds, fault):
        """While a job starts, or starts again, the victim may not exist yet."""
        return _wait(lambda: self._is_over() or self._strike(fault), seconds, pause=0.2)

    def _has_come(self, moment):
        """Or has gone, or never will."""
        lines = self.journal.read()
        is_held_at_end = (self.harness.shared / "hold-finalize").exists() and is_finalizing(lines)
        if moment == "submission" or is_held_at_end:
            return True
        if moment in ("setup", "finalize"):
            return moment == "setup" and bool(select(lines, "setup"))
        if moment == "restart" and self._lost:
            node, pids = self._lost
            return bool(set(self.harness.agent_pids(self.run_id, node)) - pids)
        attempt = last_attempt(lines)
        is_doomed = any(process.attempt == attempt for process in self._doomed)
        if moment == "train":
            started = [line for line in select(lines, "train", "starts") if line.attempt == attempt]
            return not is_doomed and len(started) >= world_size(lines, self.case)
        if moment == "stop" and any(x.attempt == attempt for x in select(lines, "train", "saves")):
            return True
        return not any(parent(process.pid) is not None for process in self._doomed)

    def _strike(self, fault):
        live = job_processes(self.harness) if self.journal.read() else []
        lines = self.journal.read()
        moment = self._moment(live, lines)
        takes_node = fault.name in (*LOSSES, "preempt")
        agent = set(self.harness.agent_pids(self.run_id, fault.node)) if takes_node else set()
        if not (hit := getattr(faults, fault.name)(self, fault.node)):
            return False
        if takes_node and not self.case.elastic:  # Else none need come in its place.
            self._lost = fault.node, agent
        victim = hit if isinstance(hit, JobProcess) else None
        was_saving = bool(victim) and Line("train", "saves", victim.attempt, victim.who) in lines
        self.strikes.append(Strike(fault.name, moment, fault.node, victim, was_saving))
        self.journal.append(Line("fault", fault.name, 0, fault.node))
        # Real training goes on for hours, so a worker that trainctl fails to stop must not end.
        if fault.name in (*CANCELS, "delete_job"):
            self._hold("train-for-ever")
        workers = [process for process in live if process.phase == "train"]
        # A victim that had finished may have exited before the signal came.
        if victim and Line("train", "finishes", victim.attempt, victim.who) in self.journal.read():
            return True
        is_alone = fault.name in LOSSES or (fault.name == "preempt" and self.case.on_kubernetes)
        is_spare = self.case.elastic and fault.node not in (0, *(each.node for each in workers))
        if fault.name in ENDS_ATTEMPT and workers and not (is_alone and is_spare):
            self._doomed = workers
            self._hold(f"train-{workers[0].attempt}")
        return True

    def _moment(self, live, lines):
        """Where the run really is, which need not be where the fault was meant to fall."""
        phases = {process.phase for process in live}
        if self.is_submitting():
            return "submission"
        if "finalize" in phases:
            return "finalize"
        attempt = last_attempt(lines)
        if "train" in phases:
            saving = any(line.attempt == attempt for line in select(lines, "train", "saves"))
            return "stop" if saving else "train"
        if "setup" in phases:
            return "setup"
        done = [line for line in select(lines, "train", "finishes") if line.attempt == attempt]
        if is_finalizing(lines) or len(done) == world_size(lines, self.case):
            return "end"
        return "restart" if any(hit.name in ENDS_ATTEMPT for hit in self.strikes) else "start"

    def _judge(self):
        if not _wait(self._is_over):
            status = self._box.status(self.run_id)
            self.problems.append(f"no end: {status['state']}, {status['reason']}")
            return
        self.journal.append(REPORTED)
        status = self._followers_status()
        self.ending = Ending.of(status)
        if not _wait(lambda: not self._leftovers(), 45, pause=0.5):
            self.problems.append(f"orphans: {self._leftovers()}")
        self._name_restarts()
        later = self._later_status()
        if Ending.of(later) != self.ending:
            self.problems.append(f"two answers: {self.ending}, and later {Ending.of(later)}")
        self.problems += oracle.violations(self.case, self.strikes, self.journal.read(), status)
        self.problems += (f"leaked secret: in {place}" for place in self._leaks())

    def _name_restarts(self):
        """What looked like the run's end was a restart, if the job began again afterwards."""
        lines = self.journal.read()
        places = [place for place, line in enumerate(lines) if line.phase == "fault"]
        for number, (strike, place) in enumerate(zip(self.strikes, places, strict=True)):
            if strike.moment == "end" and select(lines[place:], "setup", "starts"):
                self.strikes[number] = strike._replace(moment="restart")

    def _followers_status(self):
        if not self._is_first_client:
            return self._box.status(self.run_id)
        printed = json.loads((self._box.root / "client-out.txt").read_text())
        # A submission that a fault broke off prints an error, and no status.
        status = printed if "state" in printed else self._box.status(self.run_id)
        if self.client.returncode != status["exit_code"]:
            self.problems.append(f"wrong exit: {self.client.returncode}, for {Ending.of(status)}")
        return status

    def _later_status(self):
        """From a record with no result, or it would only repeat what the follower stored."""
        self.is_submitting()
        (name, record), home = self._record, self._box.root / "later"
        (home / "runs").mkdir(parents=True)
        (home / "runs" / name).write_text(json.dumps(record))
        env = {**self._box.env, "TRAINCTL_HOME": str(home)}
        printed = self._box.cli("status", "--json", self.run_id, env=env, code=0).stdout
        self.keep("later", printed)
        return json.loads(printed)

    def _leftovers(self):
        watchers = [f"supervisor {pid}" for pid in supervisors(self.run_id)]
        frozen = [f"frozen agent {pid}" for pid in filter(is_frozen, self.frozen)]
        return self.harness.leftovers(self.run_id) + watchers + frozen

    def _leaks(self):
        places = {}
        with contextlib.suppress(FileNotFoundError):  # Slurm was never given the job
            places["the scheduler"] = self.harness.stored_text(self.run_id)
        for folder in (self._box.root, self.harness.shared):
            places.update((path, path.read_bytes()) for path in folder.rglob("*") if path.is_file())
        forms = (self._secret.encode(), base64.b64encode(self._secret.encode()))
        return [place for place, data in places.items() if any(form in data for form in forms)]

    def _end_processes(self):
        pids = pids_of(self.harness.processes()) + list(filter(is_frozen, self.frozen))
        if self.run_id:
            pids += supervisors(self.run_id)
            for node in range(self.case.nodes + self.case.spares):
                pids += self.harness.agent_pids(self.run_id, node)
        send(pids, signal.SIGKILL)
        if self.client:
            self.client.kill()
            self.client.wait()
