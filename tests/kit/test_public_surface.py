"""Public names keep working. tests/kit/public_surface.txt lists them."""

import pytest

from kit.surface import call_lines, recorded, surface


def test_the_surface_is_what_was_recorded(sandbox):
    now, promised = surface(sandbox), recorded()
    gone, new = ("\n".join(sorted(lines)) for lines in (promised - now, now - promised))
    assert not gone, f"users rely on these, so put them back:\n{gone}"
    assert not new, f"these are new; if they are for good, run tests/kit/surface.py:\n{new}"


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
