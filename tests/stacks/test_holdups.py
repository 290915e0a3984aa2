"""Which ranks the evidence names."""

import pytest

from trainctl.agent.control.holdups import explain_hang, find_holdup
from trainctl.agent.protocol.requests import Collectives, StackGroup


def at(stack, *ranks, sample=0, stopped=False, **groups):
    """Each of `groups` is a count of collectives, negative while the last has not ended."""
    counters = tuple(Collectives(name, abs(count), count < 0) for name, count in groups.items())
    return StackGroup(stack, ranks, ranks[0] // 2, sample, counters, stopped)


@pytest.mark.parametrize(
    ("groups", "named"),
    [
        ([at("all_reduce", 0, 1, 3), at("load", 2)], [2]),
        ([at("all_reduce", 0), at("load", 1)], []),
        ([at("all_reduce", 0, 1), at("load", 2, 3)], []),
        ([at("all_reduce", 0, 1, 2, 3)], []),
        ([at("all_reduce", 0, 1), at("barrier", 2), at("load", 3)], [3]),
        ([at("all_reduce", 0, 1, 2), at("barrier", 3)], [3]),
        ([at("all_reduce", 0), at("load", 1, 2, 3)], []),
        ([at("a", 0, 1), at("b", 2), at("c", 3)], []),
        ([at("wait", 0), at("stopped", 1, stopped=True)], [1]),
        ([at("all_reduce", 0, world=-5), at("load", 1, world=4)], [1]),
        ([at("all_reduce", 0, world=-5), at("load", 1, 2, 3, world=4)], [1, 2, 3]),
        ([at("all_reduce", 0, world=-5), at("barrier", 1, world=-5)], []),
        ([at("x", 0, a=-2), at("y", 1, a=1, b=-7), at("z", 2, b=6)], [2]),
        ([at("x", 0, a=-2, b=1), at("y", 1, a=1, b=-2)], []),
    ],
)
def test_one_sample(groups, named):
    assert list(find_holdup(groups).ranks) == named
    failure = explain_hang(groups, "silence", "", 143).failure
    assert failure.rank == min(named, default=None)
    assert all(f":\n{group.stack}" in failure.evidence for group in groups)


@pytest.mark.parametrize(("late", "named"), [([1, 1, 1, 0, 2], (1,)), ([1, 1, 0, 0, 2], ())])
def test_a_rank_is_named_only_if_most_samples_point_to_it(late, named):
    groups = []
    for sample, rank in enumerate(late):
        groups += [at("all_reduce" if n != rank else "work", n, sample=sample) for n in range(3)]
    assert find_holdup(groups).ranks == named
