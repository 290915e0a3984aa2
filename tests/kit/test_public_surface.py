"""Public names keep working. tests/kit/public_surface.txt lists them."""

import pytest

from kit.surface import call_lines, in_plain_sight, lines_about, recorded, surface


def test_what_is_listed_holds_and_what_users_see_is_listed(sandbox):
    now, promised = surface(sandbox), recorded()
    gone = "\n".join(sorted(promised - now))
    new = "\n".join(sorted(in_plain_sight(now) - promised))
    assert not gone, f"users rely on these, so put them back:\n{gone}"
    assert not new, f"these are new; if they are for good, run `make surface`:\n{new}"


def test_a_member_is_public_only_once_it_is_listed():
    seen = {
        "python trainctl.Failure",
        "python trainctl.testing.Sandbox",
        "python trainctl.Scheduler demands submit",
        "command run --fast",
        "event start host",
    }
    field = {"python trainctl.Failure.host", "python trainctl.Failure takes host"}
    method = {"python trainctl.Run.wait()", "python trainctl.Run.wait takes timeout"}
    others = {"python trainctl.Failure.hosts", "python trainctl.testing.Sandbox.root"}
    lines = seen | field | method | others
    assert in_plain_sight(lines) == seen
    assert lines_about("trainctl.Failure.host", lines) == field
    assert lines_about("trainctl.Run.wait", lines) == method


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a, b=1, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda z, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
    ],
)
def test_a_change_that_breaks_a_call_counts_as_a_removal(changed, breaks):
    before = set(call_lines("f", lambda a, b=1, *, c=2: None))
    assert bool(before - set(call_lines("f", changed))) == breaks
