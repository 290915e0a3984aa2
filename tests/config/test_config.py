import codecs
import datetime
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import trainctl
from planning.kit import PAPER, PaperOptions
from trainctl import Expand, Job, Recipe, Registry, Step, UsageError
from trainctl.config.convert import Converter
from trainctl.config.reader import read_yaml

AS_TYPED = ["3.10", "off", "0123", "12:00:00", "a$$b", "$(X)", "1e3", "0x1F", "2024-01-01", "1_0"]


def job_from(data):
    data = data.encode() if isinstance(data, str) else data
    return Converter().build(read_yaml(data, "r.yaml", Path("/project")), Job)


@pytest.mark.parametrize("text", AS_TYPED)
def test_scalars_arrive_as_typed(text):
    job = job_from(f"env:\n  A: {text}\nrun:\n  - x\n  - {text}")
    assert (job.env, job.run) == ({"A": text}, ("x", text))


def test_null_is_a_word_in_an_argv():
    assert job_from("run: [echo, null, ~, '']").run == ("echo", "null", "~", "")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), max_size=4))
def test_any_text_survives_the_file(words):
    env = {f"V{number}": word for number, word in enumerate(words)}
    job = job_from(yaml.safe_dump({"run": ["x", *words], "env": env}))
    assert (job.run, job.env) == (("x", *words), env)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: f"---\n{text}...\n---\n".encode(),
    ],
    ids=["crlf", "bom", "utf-16", "utf-16-be", "markers"],
)
def test_a_recipe_may_be_saved_in_any_usual_way(save):
    job = job_from(save("name: größe\nrun: |\n  a\n  b\n"))
    assert (job.name, job.run) == ("größe", "a\nb\n")


def test_anchors_and_merge_keys(planner):
    plan = planner("""
        x-first: &first {A: first, B: first}
        x-second: &second {B: second, C: second, D: second}
        env:
          D: own
          <<: [*first, *second]
        run: [t]
    """)
    assert plan.job.env == {"A": "first", "B": "first", "C": "second", "D": "own"}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1h30m", 5400), ("04:00:00", 14400), ("1-00:00:00", 86400), ("2 days", 172800)],
)
def test_durations(text, seconds):
    assert job_from(f"run: t\ntime_limit: {text}").time_limit == seconds


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("run: t\nnodez: 2", "trainctl.yaml:2: unknown key 'nodez'; did you mean 'nodes'?"),
        ("run: t\nenviron:\n  A: b", "trainctl.yaml:2: unknown key 'environ'"),
        ("run: t\nstop:\n  grase: 1m", ":3: stop: unknown key 'grase'; did you mean 'grace'?"),
        ("run: t\nsetup:\n- {run: x, origin: me}", ":3: setup[0]: unknown key 'origin'"),
        (
            "run: t\nnodes: 1\nnodes: 2",
            ":3: key 'nodes' is repeated; the first is at trainctl.yaml:2",
        ),
        ("run: t\ntime_limit: 90", ":2: time_limit: 90 needs a unit"),
        ("run: t\nnodes: two", ":2: nodes: expected a whole number, found 'two'"),
        ("run: t\nnodes: 0", ":2: nodes: must be between 1 and 16,384"),
        ("run: t\nnodes: " + "9" * 5000, "expected a whole number"),
        ("run: t\nlauncher: torchrn", "did you mean 'torchrun'?"),
        ("run: t\nenv: [A=b]", ":2: env: expected a map"),
        ("run: t\nenv:\n  A: [b]", ":3: env.A: expected one value, found a list; put it in quotes"),
        ("run: t\nenv:\n  1A: b", ":3: env: '1A' must be letters"),
        ('run: t\nenv: {A: "\\0"}', "NUL"),
        ("run: t\nenv: {A: {prepend: a, append: b}}", "needs exactly one of"),
        ("run: t\nsetup:\n  - echo note: hi", "If this is a command, put it in quotes"),
        ("run: t\nsetup:\n  - name: x", ":3: setup[0]: needs the key 'run'"),
        ("run:\n  - t\n  -\n  - u", ":3: run[1]: is empty"),
        ("run: ! false", "YAML reads '!' as a tag"),
        ("run: !!python/object/apply:os.getcwd []", "as a tag"),
        ("run: t\npersist: [../up]", "must be a path inside the code"),
        ("run: t\nstop:\n\tgrace: 1m", ":3: not valid YAML"),
        ("name:\xa0a\nrun: t", "Line 1 has a no-break space"),
        ("```yaml\nrun: t\n```", "Remove the Markdown fence"),
        ("run: [a, b\nnodes: 2", "not valid YAML"),
        ("run: [*a]", "unknown anchor 'a'"),
        ("run: &a [*a]", "unknown anchor 'a'"),
        ("run: t\n---\nrun: u", ":3: a second YAML document"),
        ("nodes: 2", "needs the key 'run'"),
        ("run: []", "run is empty"),
        ("# nothing", "needs the key 'run'"),
        ("- a", "expected a map"),
        ("run: t\ncode: nowhere", ":2: code: there is no folder"),
        ("run: t\ncode:\n  cwd: nowhere", ":3: code.cwd: there is no folder nowhere"),
        ("run: t\ncode: {ref: v1}", "has ref without git"),
        ("run: t\ncode: https://git.example/a.git", "written as `{git: URL}`"),
        ("run: t\nactivate: .venv", ":2: activate: expected a map (venv, conda, uv)"),
        ("run: t\nhang_timeout: off", "For none, write null"),
        ("run: t\nmounts: [/data]", "bind a folder with `{NAME: PATH}`"),
        ("command: t", "did you mean 'run'?"),
        ("run: t\ngpus_per_node: 8", ":2: unknown key 'gpus_per_node'; write it under `options`"),
        ("run: t\noptions: {partition: gpu}", "it is an option of "),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_recipe_is_refused_with_its_line_and_cause(planner, text, expected):
    assert expected in planner.error(text)


@pytest.mark.parametrize("secrets", ["{A: hunter2}", "[A=hunter2]", "A=hunter2", "[A: hunter2]"])
def test_a_secrets_value_is_refused_and_not_repeated(planner, secrets):
    error = planner.error(f"run: t\nsecrets: {secrets}")
    assert ":2: secrets: a secret's value is never written down" in error
    assert "hunter2" not in error


def test_a_program_in_place_of_a_recipe(sandbox):
    with pytest.raises(UsageError, match="trainctl run -- python3 train"):
        trainctl.load_recipe(sandbox.write("train.py", "if True: pass").name)


def test_text_is_utf_8_in_any_locale(sandbox):
    sandbox.env.update(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    sandbox.write("trainctl.yaml", "env: {A: Zoë}\nrun: [printenv, A]")
    assert sandbox.cli("run", code=0).stdout == "[rank 0] Zoë\n"
    sandbox.write("trainctl.yaml", "output_root: größe\nrun: t")
    assert "PYTHONUTF8=1" in sandbox.cli("run", code=2).stderr


def test_another_encoding_is_named_as_the_cause():
    with pytest.raises(UsageError, match=r"r.yaml:2: .*save the file as UTF-8"):
        job_from("run: t\nname: größe\n".encode("cp1252"))


def test_limits(planner):
    laughs = "x-0: &a0 [lol, lol]\n" + "".join(
        f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)
    )
    tower = "x-0: &a0 []\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))
    long_text = f"x-a: &a {'a' * 500_000}\nrun: [{'*a, ' * 100}]"
    assert "with aliases expanded" in planner.error(laughs)
    assert "with aliases expanded" in planner.error(long_text)
    assert "nested more than 64 deep" in planner.error(tower)
    assert "nested more than 64 deep" in planner.error("run: " + "[" * 100_000)
    assert "larger than 1 MiB" in planner.error("run: t\n#" + "x" * 2**20)
    assert "128 KiB" in planner.error(f"run: [t, {'x' * 2**17}]")


def test_options_of_every_type(planner):
    plan = planner("""
        run: [t]
        options:
          exclusive: yes
          share: 5e-1
          policy: Never
          patience: 3m
          key_file: keys/id
          extra_args: --one
          selector: {a.b/c: 1.10}
          volumes: {v: {source: {csi: {readOnly: true}}, at: /v}}
          patch: {n: 3, text: "3", mode: 0644, gone: null, word: no, size: 1e3, list: [0.5]}
    """)
    options = plan.options.of(PaperOptions)
    assert (options.exclusive, options.share, options.policy) == (True, 0.5, "Never")
    assert (options.patience, options.extra_args) == (180, ("--one",))
    assert options.key_file == str(planner.sandbox.project / "keys/id")
    assert options.selector == {"a.b/c": "1.10"}
    assert options.volumes["v"].source == {"csi": {"readOnly": True}}
    assert options.patch == {
        "n": 3, "text": "3", "mode": 0o644, "gone": None, "word": "no", "size": "1e3", "list": [0.5]
    }  # fmt: skip


def test_a_recipe_from_python_values(sandbox):
    (sandbox.project / "src").mkdir()
    keys = {
        "run": ["t", 3, 1e-4, Path("a b"), "null", Expand(expand="${RANK}")],
        "nodes": 2,
        "env": {"A": True, "B": "null"},
        "code": Path("src"),
        "time_limit": datetime.timedelta(hours=1),
        "setup": [Step(run="x", name="mine", timeout=60, bake=True)],
    }
    plan = trainctl.plan(
        Recipe(keys),
        backend="paper",
        options={"exclusive": True, "patch": {"a": 1, "b": "1"}},
        set={"stop.grace": "5s", "env.LR": 0.1},
        args=["--n", 4],
        registry=Registry({"paper": PAPER}),
    )
    assert plan.command == ("t", "3", "0.0001", "a b", "null", Expand(expand="${RANK}"), "--n", "4")
    assert plan.job.env == {"A": "True", "B": "null", "LR": "0.1"}
    assert (plan.job.nodes, plan.job.time_limit, plan.job.stop.grace) == (2, 3600, 5)
    assert plan.job.code.path == str(sandbox.project / "src")
    assert plan.job.setup == (Step(run="x", name="mine", timeout=60, bake=True, origin="recipe"),)
    assert (plan.options["exclusive"], plan.options["patch"]) == (True, {"a": 1, "b": "1"})


def test_python_values_that_a_recipe_cannot_hold():
    circle = {}
    circle["env"] = circle
    with pytest.raises(UsageError, match="a set cannot be part of a recipe"):
        Recipe({"run": {"a", "b"}})
    with pytest.raises(UsageError, match="nested more than"):
        Recipe(circle)


def test_the_schema_agrees_with_the_planner(sandbox):
    import jsonschema

    schema = json.loads(sandbox.cli("schema", code=0).stdout)
    validator = jsonschema.Draft7Validator(schema)
    validator.check_schema(schema)
    root = Path(__file__).parents[2]
    manual = (root / "docs/recipes.md").read_text()
    recipes = [block.partition("```")[0] for block in manual.split("```yaml\n")[1:]]
    recipes = [text for text in recipes if "\nrun:" in f"\n{text}"]
    recipes += [path.read_text() for path in root.glob("examples/**/trainctl.yaml")]
    assert len(recipes) > 2
    for text in recipes:
        validator.validate(yaml.safe_load(text))
    for bad in (
        {"nodez": 1},
        {"nodes": "two"},
        {"time_limit": 90},
        {"launcher": "mpich"},
        {"setup": [{"rnu": "x"}]},
        {"backend": "slurm", "options": {"namespace": "x"}},
        {"backends": {"slurm": {"options": {"partiton": "x"}}}},
    ):
        assert not validator.is_valid({"run": "t", **bad}), bad
