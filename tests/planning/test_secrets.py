import pytest

from trainctl import UsageError
from trainctl.planning import read_secrets


@pytest.mark.parametrize(
    "keys",
    [
        {"run": ["t", "--token=s3cret-value"]},
        {"env.URL": "https://u:s3cret-value@h"},
        {"setup": ["login s3cret-value"]},
        {"options.patch": {"a": ["s3cret-value"]}},
    ],
)
def test_a_secrets_value_may_not_appear_in_the_plan(planner, monkeypatch, keys):
    monkeypatch.setenv("KEY", "s3cret-value")
    error = planner.error("run: t\nsecrets: [KEY]", set=keys)
    assert "the value of the secret KEY is written out" in error
    assert "s3cret-value" not in error


def test_reading_secrets(planner, monkeypatch):
    job = planner("run: t\nsecrets: [A, {name: B, optional: true}, {name: C, secret: s}]").job
    monkeypatch.setenv("C", "not the cluster's")
    with pytest.raises(UsageError, match="the secret A is needed"):
        read_secrets(job)
    monkeypatch.setenv("A", "a\nb")
    assert read_secrets(job) == {"A": "a\nb"}
