"""Which hosts an attempt's failure is to be blamed on."""

from __future__ import annotations

from typing import Sequence

from ..protocol.control import Pairing
from ..protocol.failures import Failure, Fault
from ..protocol.plan import Plan
from . import wire
from .membership import Membership
from .pairs import PairTest
from .ports import WorkerPorts


class Suspects:
    """The evidence against hosts: rules that name them, crashes that recur, and tests in pairs."""

    def __init__(self, plan: Plan, members: Membership, ports: WorkerPorts) -> None:
        self._plan = plan
        self._members = members
        self._ports = ports
        self._accused: dict[int, Fault] = {}
        self._crashing: set[int] = set()
        self._crashed: int | None = None
        """The member on which the last attempt ended with a crash."""
        self._crashes_by_rank: dict[int | None, set[int]] = {}
        self._test: PairTest | None = None
        self._pairings: dict[int, Pairing] = {}
        self.round = ""
        """Names the round of the test in pairs, while one is under way."""

    def note(self, index: int, fault: Fault) -> None:
        if fault.host_fault:
            self._accused.setdefault(index, fault)
        if fault.unexplained:
            self._crashing.add(index)

    def pairing(self, index: int) -> Pairing | None:
        return self._pairings.get(index)

    def is_testing(self, cause: Fault, candidates: list[int]) -> bool:
        """Whether a test in pairs is under way. This starts it, and moves it on."""
        if not self._test:
            is_unplaced = cause.failure.kind == "network" and not self._accused
            if not (is_unplaced and self._plan.pair_test and len(candidates) > 2):
                return False
            self._test = PairTest(candidates)
            self._begin_round()
        present = self._members.present
        if all(i not in present or present[i].report.tested == self.round for i in self._pairings):
            passed = {i: i in present and present[i].report.passed for i in self._pairings}
            self._test.finish_round(passed)
            self._begin_round()
        return bool(self._pairings)

    def _begin_round(self) -> None:
        assert self._test
        present = self._members.present
        self._pairings, self.round = {}, wire.nonce() if self._test.pairs else ""
        for number, pair in enumerate(self._test.pairs):
            address = present[pair[0]].member.address if pair[0] in present else None
            port = self._ports.first_choice(number)  # Pairs may share a machine.
            for side, index in enumerate(pair):
                self._pairings[index] = Pairing(self.round, side, address, port)

    def conclude(self, cause: Fault | None, earlier: Sequence[Failure]) -> dict[int, Fault]:
        """The members at fault in the attempt that is over, each with what to say of it."""
        found, self._accused = self._accused, {}
        test, self._test, self._pairings, self.round = self._test, None, {}, ""
        crashed, self._crashed = self._crashed, None
        crashing, self._crashing = self._crashing, set()
        if not cause:
            return found
        failure, index = cause.failure, cause.failure.node
        for bad in test.at_fault if test else ():
            message = f"node {bad} failed the test in pairs, after {failure.message}"
            named = failure._replace(message=message, node=bad, host=self._members.host_of(bad))
            found[bad] = cause._replace(failure=named, host_fault=True)
        if cause.unexplained and index is not None and crashing == {index} and self._plan.nodes > 1:
            self._crashed = index
            places = self._crashes_by_rank.setdefault(failure.rank, set())
            places.add(index)
            hosts = {f.host for f in earlier if (f.kind, f.rank) == (failure.kind, failure.rank)}
            follows_rank = len(places) > 1 or hosts - {failure.host}
            if crashed == index and not follows_rank:
                named = failure._replace(message=f"{failure.message}, twice running on that host")
                found[index] = cause._replace(failure=named, host_fault=True)
        return found
