"""Finding the host behind a failure of the fabric, by testing the members in pairs."""

from __future__ import annotations

from typing import Mapping, Sequence

_MOST_ROUNDS = 3


class PairTest:
    """Rounds of pairs. A member is at fault if it fails twice, once with a partner that is sound.

    Two rounds are enough, unless an odd member had to sit one out.
    """

    def __init__(self, members: Sequence[int]) -> None:
        self._failed_with: dict[int, set[int]] = {index: set() for index in members}
        self._sound: set[int] = set()
        self.round = 0
        self.pairs: list[tuple[int, int]] = []
        """Those of the current round. There are none once the test is over."""
        self._next_round()

    def finish_round(self, passed: Mapping[int, bool]) -> None:
        for one, other in self.pairs:
            if passed[one] and passed[other]:
                self._sound |= {one, other}
            else:
                self._failed_with[one].add(other)
                self._failed_with[other].add(one)
        self._next_round()

    @property
    def at_fault(self) -> list[int]:
        return [index for index in self._failed_with if self._is_at_fault(index)]

    def _is_at_fault(self, index: int) -> bool:
        partners = self._failed_with[index]
        return index not in self._sound and len(partners) > 1 and bool(partners & self._sound)

    def _next_round(self) -> None:
        self.round += 1
        self.pairs = []
        open_ = [i for i in self._failed_with if i not in self._sound and not self._is_at_fault(i)]
        free = [*sorted(self._sound), *open_]
        for index in open_ if self.round <= _MOST_ROUNDS else ():
            new = (i for i in free if i != index and i not in self._failed_with[index])
            if index in free and (partner := next(new, None)) is not None:
                self.pairs.append((index, partner))
                free.remove(index)
                free.remove(partner)
