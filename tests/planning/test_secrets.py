import pytest

from trainctl import UsageError
from trainctl.planning import read_secrets
from trainctl.snapshot import packing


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


def test_one_secret_needs_no_list(planner):
    assert [secret.name for secret in planner("run: t\nsecrets: HF_TOKEN").job.secrets] == [
        "HF_TOKEN"
    ]


@pytest.mark.parametrize("name", [".env", "deep/config.ipynb"])
def test_a_file_that_holds_a_secrets_value_is_refused_and_never_stored(planner, monkeypatch, name):
    monkeypatch.setattr(packing, "_SETTLE_NS", 0)
    recipe, box = "run: t\nsecrets: [KEY]", planner.sandbox
    box.write(name, "x" * ((1 << 20) - 9) + "KEY=s3cret-value\n")
    monkeypatch.setenv("KEY", "another-value")
    planner(recipe)
    for blob in (box.state / "blobs").iterdir():
        blob.unlink()
    monkeypatch.setenv("KEY", "s3cret-value")
    error = planner.error(recipe)
    assert f"{name} holds the value of the secret KEY" in error and "s3cret" not in error
    assert list((box.state / "blobs").iterdir()) == []
    box.write(".trainctlignore", name)
    assert planner(recipe).code.files == 2


@pytest.mark.parametrize(
    ("value", "warned"),
    [
        *((text, True) for text in ("<YOUR_HF_TOKEN>", "your-token-here", "hf_xxxx", "KEY", "...")),
        *((text, False) for text in ("hf_k8Jq2ZrT0v", "yours7rulyA1", "a<b>c9Kq")),
    ],
)
def test_a_placeholder_draws_a_warning(planner, monkeypatch, value, warned):
    monkeypatch.setenv("KEY", value)
    planner.sandbox.write("README.md", "export KEY=<YOUR_HF_TOKEN>")
    warnings = planner("run: t\nsecrets: [KEY]\nenv: {EOS: <eos>, API: <your api key>}").warnings
    names = [text.split()[0] for text in warnings if "placeholder" in text]
    assert names == ["KEY"] * warned + ["API"]


@pytest.mark.parametrize(
    ("value", "data", "is_refused"),
    [
        ('pa"ss-1234', b'KEY="pa\\"ss-1234"', True),
        ("p@ss/word1", b"URL=db://me:p%40ss%2Fword1@h", True),
        ("s3cret-value", "KEY=s3cret-value".encode("utf-16"), True),
        ("postgres", b"export KEY='postgres'", True),
        ("postgres", b"import postgres", False),
    ],
)
def test_a_secret_is_found_as_files_spell_it(planner, monkeypatch, value, data, is_refused):
    monkeypatch.setenv("KEY", value)
    (planner.sandbox.project / "file").write_bytes(data)
    if is_refused:
        assert "file holds the value" in planner.error("run: t\nsecrets: KEY")
    else:
        assert planner("run: t\nsecrets: KEY").code.files == 2


def test_a_value_that_only_looks_like_a_placeholder_is_still_kept_out_of_the_plan(
    planner, monkeypatch
):
    monkeypatch.setenv("KEY", "replace-the-old-horse")
    error = planner.error("run: t\nsecrets: [KEY]", args=["--password", "replace-the-old-horse"])
    assert "the value of the secret KEY is written out" in error
