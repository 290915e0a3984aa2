import subprocess

import pytest


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("printf %s,", "a b,,$X,"),
        ("printf %s, 'x;y' \"z|\"\n", "x;y,z|,a b,,$X,"),
        ("# it's a note\nA=1 printf %s, \\\n  x # more; words\n", "x,a b,,$X,"),
        ("printf %s, $(echo x; true)", "x,a b,,$X,"),
        ("printf %s, '$@' a#b", "$@,a#b,a b,,$X,"),
        ('true\nprintf %s, "$@" end', "a b,,$X,end,"),
    ],
)
def test_arguments_reach_a_script(planner, script, output):
    command = planner(set={"run": script}, args=["a b", "", "$X"]).command
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == output


@pytest.mark.parametrize(
    "script", ["a; b", "a | b", "a && b", "a\nb", "a > f", "(a)", "a &", "A=1", 'a # "$@"\nb']
)
def test_arguments_are_never_dropped(planner, script):
    assert planner(set={"run": script}).command[4] == script
    assert 'write "$@"' in planner.error(set={"run": script}, args=["x"])
