"""A coordinator whose members and clock are in the test's hands."""

from trainctl.agent.control.coordinator import Coordinator
from trainctl.agent.control.run_state import Ways
from trainctl.agent.protocol.control import Barrier, Hello, Member, Past, Report, Stage
from trainctl.agent.protocol.failures import Failure, Fault
from trainctl.agent.protocol.plan import Plan, Role
from trainctl.agent.protocol.stops import StopWord, stopped

EPOCH = 1e9


class Ports:
    def pick(self, attempt, roles):
        return tuple(20003 + attempt * roles + role for role in range(roles))

    def was_taken(self, port, failure):
        return failure.evidence == f"{port} is in use"


def plan_with(**keys):
    usual = {"restarts": 0, "requeues": 3, "start_timeout": 1800, "node_timeout": 300}
    usual |= {"nodes": 1, "spares": 0, "min_nodes": keys.get("nodes", 1), "steps": ()}
    usual["roles"] = (Role("", keys.get("nodes", 1), 1, "direct", ("true",)),)
    fields = {**dict.fromkeys(Plan._fields), **usual, "stop_signal": "SIGTERM", "grace": 120}
    return Plan(**{**fields, "output_dir": "/out", **keys})


class Run:
    first_report = Report(prepared=True, ready=True)

    def __init__(
        self, nodes=3, rejoin=False, present=None, past=None, avoids=False, slices=1, **keys
    ):
        self.plan = plan_with(nodes=nodes, **keys)
        self.now = 1.0
        self.reports = {}
        self.leader = Coordinator(
            self.plan,
            "digest",
            Member(0, "first0", "first0"),
            Ways(rejoin, avoids, slices),
            Ports(),
            lambda: EPOCH + self.now,
        )
        for node in range(present or self.plan.members):
            assert self.join(node, "first", past if node else None)

    @property
    def told(self):
        return self.leader.directive()

    @property
    def phase(self):
        return self.leader.phase

    def join(self, node, session, past=None):
        report, name = self.first_report, f"{session}{node}"
        hello = Hello(Member(node, name, name), past or Past(), report)
        admitted = self.leader.admit(hello, self.now)
        if admitted:
            self.reports[node] = report
        return admitted

    def say(self, node, **fields):
        self.now += 0.01
        self.reports[node] = self.reports[node]._replace(**fields)
        self.leader.receive(node, self.reports[node], self.now)

    def fail(self, node, grade, code=1):
        attempt = self.told.assignment.attempt
        self.say(
            node,
            fault=Fault(grade, Failure("exit", "failed", node, exit_code=code, attempt=attempt)),
        )

    def stop(self, node, word, **fields):
        self.say(node, stop=stopped(StopWord(word), node, 15), **fields)

    def wait(self, seconds, silent=()):
        for _ in range(seconds):
            self.now += 1
            for node in self.reports.keys() - set(silent):
                self.leader.receive(node, None, self.now)
            self.leader.tick(self.now)

    def finish(self, *nodes):
        attempt = self.told.assignment.attempt
        for node in nodes or self.reports:
            self.say(node, finished=attempt, ready=False)

    def verdict(self, *nodes):
        for stage in (Stage.FINALIZE, Stage.FINISHED):
            assert self.told.ending
            for node in nodes or self.reports:
                self.say(node, barrier=Barrier(stage))
        return self.told.verdict
