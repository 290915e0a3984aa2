"""A seeded state machine around the coordinator: members work, fail, stop, fall silent, die and are
replaced in any order, while the clock ticks. The model knows what really runs where."""

import collections
import itertools
import random

from agent.control.driver import EPOCH, Ports, plan_with
from trainctl.agent.control.coordinator import Coordinator
from trainctl.agent.control.membership import FENCE_GRACE
from trainctl.agent.control.run_state import TRANSITIONS, Ways
from trainctl.agent.protocol import failures
from trainctl.agent.protocol.control import (
    Barrier,
    Directive,
    Hello,
    Member,
    Past,
    Personal,
    Phase,
    Report,
    Stage,
)
from trainctl.agent.protocol.failures import Failure, Fault, Grade
from trainctl.agent.protocol.stops import StopWord, stopped

NODES, NODE_TIMEOUT = 4, 30
SEEDS = range(300)


class Agent:
    """What one agent really does, and the last directive that reached it."""

    def __init__(self, index, name, now):
        self.member = Member(index, name, name)
        self.report = Report()
        self.told, self.personal = Directive(), Personal()
        self.heard = now
        self.running = self.rank = None
        self.frozen = False
        self.silent = self.connected = False


class World:
    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        self.rejoin = choose.random() < 0.7
        spares, least = (choose.randrange(3), choose.randrange(2, 5)) if seed % 2 else (0, NODES)
        self.plan = plan_with(
            nodes=NODES,
            spares=spares,
            min_nodes=least,
            restarts=choose.randrange(3),
            requeues=choose.randrange(4),
            node_timeout=NODE_TIMEOUT,
            start_timeout=200,
            time_limit=choose.choice([None, None, 150]),
        )
        self.now = 1.0
        self.names = (f"host{number}" for number in itertools.count())
        self.agents = [
            Agent(index, next(self.names), self.now) for index in range(self.plan.members)
        ]
        self.leader = Coordinator(
            self.plan,
            "digest",
            self.agents[0].member,
            Ways(self.rejoin),
            Ports(),
            lambda: EPOCH + self.now,
        )
        self.completed = set()
        """The attempt and rank of each member whose workers finished unprompted."""
        self.happened = set()
        """The kind of each fault that really struck."""
        self.hosts = collections.defaultdict(set)
        self.phases = {Phase.JOINING}
        self.verdict = None
        self.sizes = {}

    # The moves

    def work(self, agent):
        """Exchange messages, and do the next thing that a real member would."""
        if agent.silent or not self.speak(agent):
            return
        told, report = agent.told, agent.report
        attempt = told.assignment.attempt if told.assignment else None
        if agent.running is not None:
            halted = told.phase is not Phase.RUNNING or attempt != agent.running or report.stop
            if halted or self.random.random() < 0.1:
                self.completed |= set() if halted else {(agent.running, agent.rank)}
                self.end_workers(agent)
        elif report.leaving:
            self.die(agent)
        elif told.ending or report.stop:
            passed = told.barrier.stage >= Stage.FINALIZE
            self.say(agent, barrier=Barrier(Stage.FINISHED if passed else Stage.FINALIZE))
        elif attempt is not None and not report.prepared:
            self.say(agent, prepared=True)
        elif not agent.personal.seat:
            self.say(agent, ready=False)
        elif attempt is not None and attempt > report.finished:
            if report.ready and told.phase >= Phase.RUNNING:
                agent.running, agent.rank = attempt, agent.personal.seat.rank
                self.sizes[attempt] = told.assignment.nodes
                assert not agent.personal.benched
            self.say(agent, ready=agent.running is None)

    def fail(self, agent):
        if agent.running is not None:
            self.happened.add("exit")
            code, grade = (
                self.random.randrange(1, 9),
                self.random.choice([Grade.ECHO, Grade.WORKER]),
            )
            failure = Failure("exit", "", agent.member.index, exit_code=code, attempt=agent.running)
            is_the_hosts = grade is Grade.WORKER and self.random.random() < 0.3
            self.end_workers(agent, fault=Fault(grade, failure, host_fault=is_the_hosts))

    def stop(self, agent):
        word = self.random.choice([StopWord.CANCELLED, StopWord.PREEMPTED, StopWord.PREEMPTED])
        assignment = agent.told.assignment
        left = (assignment.requeues if assignment else 0) < self.plan.requeues
        leaving = self.rejoin and word is StopWord.PREEMPTED and left and not agent.told.ending
        # A coordinator that leaves is followed by another, which is a run of its own here.
        if not agent.report.stop and not (leaving and agent.member.index == 0):
            self.happened.add(word.value)
            self.say(agent, stop=stopped(word, agent.member.index, 15), leaving=leaving)

    def fall_silent(self, agent):
        if agent.member.index:
            self.happened.add("node_lost")
            agent.silent = True

    def come_back(self, agent):
        agent.silent = False

    def die(self, agent):
        if agent.member.index:
            self.happened.add("node_lost")
            if agent.connected and not agent.silent and self.leader.has(agent.member):
                self.leader.disconnect(agent.member.index, self.now)
            self.agents.remove(agent)

    def replace(self, _):
        """The scheduler cannot tell a silent member from a dead one, and replaces either."""
        heard = {agent.member.index for agent in self.agents if not agent.silent}
        if self.rejoin and (absent := sorted(set(range(self.plan.members)) - heard)):
            self.agents.append(Agent(self.random.choice(absent), next(self.names), self.now))

    def tick(self, _):
        for _ in range(self.random.choice([1, 1, 1, 4, 20])):
            self.now += 1
            for agent in list(self.agents):
                if not agent.silent:
                    self.speak(agent)
                if self.plan.elastic and self.now > agent.heard + self.plan.lease:
                    agent.frozen = True
                if (
                    agent.running is not None
                    and self.now > agent.heard + NODE_TIMEOUT + FENCE_GRACE
                ):
                    loss = failures.lost(agent.member.index, "it could not reach node 0")
                    loss = loss.with_failure(loss.failure._replace(attempt=agent.running))
                    self.end_workers(agent, fault=loss)
            self.leader.tick(self.now)
            self.check()

    # What they share

    def end_workers(self, agent, **fields):
        attempt, agent.running = agent.running, None
        self.say(agent, finished=attempt, ready=False, **fields)

    def say(self, agent, **fields):
        agent.report = agent.report._replace(**fields)
        if not agent.silent:
            self.speak(agent)

    def speak(self, agent):
        agent.connected = self.leader.admit(Hello(agent.member, Past(), agent.report), self.now)
        if agent.connected:
            self.hosts[agent.member.index].add(agent.member.host)
            agent.told, agent.heard = self.leader.directive(), self.now
            agent.personal = self.leader.personal(agent.member.index)
            is_current = agent.personal.seat and agent.told.assignment.attempt == agent.running
            if agent.frozen and agent.running is not None and not is_current:
                agent.report = agent.report._replace(finished=agent.running)
                agent.running = None
            agent.frozen = False
        self.check()
        return agent.connected

    # What must always hold

    def check(self):
        running = [agent for agent in self.agents if agent.running is not None and not agent.frozen]
        assert len({agent.running for agent in running}) <= 1, "two attempts overlap"
        assert len({agent.rank for agent in running}) == len(running), "a rank runs twice"
        told = self.leader.directive()
        assert told.phase >= max(self.phases) or max(self.phases) < Phase.ENDING
        self.phases.add(told.phase)
        assert self.verdict in (None, told.verdict), "the verdict changed"
        self.verdict = told.verdict

    def check_verdict(self):
        verdict, plan = self.verdict, self.plan
        assert verdict.attempts <= 1 + plan.restarts + plan.requeues
        assert [failure.attempt for failure in verdict.failures] == [*range(verdict.attempts - 1)]
        if verdict.state == "succeeded":
            size = self.sizes[verdict.attempts - 1]
            assert size >= plan.min_nodes
            assert self.completed >= {(verdict.attempts - 1, rank) for rank in range(size)}
        elif verdict.state == "cancelled":
            assert "cancelled" in self.happened
        for failure in filter(None, (verdict.failure, *verdict.failures)):
            if failure.kind == "time_limit":
                assert self.now > plan.time_limit
            else:
                assert failure.kind in self.happened
                assert failure.host in (self.hosts[failure.node] or {None})
        if verdict.requeue:
            assert verdict.failure.kind in ("node_lost", "preempted")

    def play(self):
        moves = {self.work: 60, self.tick: 8, self.replace: 4, self.come_back: 2}
        for fault in (self.fail, self.stop, self.fall_silent, self.die):
            moves[fault] = self.random.choice([0, 0.5, 2])
        calm = {self.work: 4, self.tick: 1}
        for number in range(3000):
            now = moves if number < 600 else calm
            self.random.choices(list(now), list(now.values()))[0](self.random.choice(self.agents))
            self.check()
            if self.verdict:
                return self.check_verdict()
        raise AssertionError(f"the run never ends: {self.leader.directive()}")


def test_every_run_ends_truly_and_the_seeds_reach_every_phase_and_ending():
    played = [World(seed) for seed in SEEDS]
    for seed, world in zip(SEEDS, played, strict=True):
        try:
            world.play()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error!r}") from error
    assert set().union(*(world.phases for world in played)) == set(TRANSITIONS)
    verdicts = [world.verdict for world in played]
    assert {v.failure.kind if v.failure else v.state for v in verdicts} == {
        *("succeeded", "cancelled", "exit", "node_lost", "preempted", "time_limit")
    }
    recovered = {f.kind for v in verdicts if v.state == "succeeded" for f in v.failures}
    assert recovered == {"exit", "node_lost", "preempted"}
    assert {size for world in played for size in world.sizes.values()} == {2, 3, NODES}
