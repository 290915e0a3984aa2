import pytest


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("run: [t, $TRAINCTL_OUTPUT_DIR/x]", "{expand: '${TRAINCTL_OUTPUT_DIR}'}"),
        ("run: t\nenv:\n  A: ${TRAINCTL_RUN_ID}", "env.A: $TRAINCTL_RUN_ID arrives as typed"),
        ("run: [t, {expand: $HOME/x}]", "so $HOME arrives as typed"),
        ("run: t\nenv: {A: {expand: '${B:-c}'}}", "so ${B:-c} arrives as typed"),
        ("run: t\nenv: {PATH: /opt/bin:$PATH}", "env.PATH: $PATH arrives as typed"),
        ("run: [t, --rank, $RANK]", "{expand: '${RANK}'}"),
        ("run: t\nenv: {TRAINCTL_OUTPUT_DIR: /x}", "set `output_dir` instead"),
        ("run:\n- python a.py\n- python b.py", "'python a.py' is the name of one program"),
        ("run: [torchrun, t.py]", "`run` starts torchrun"),
        ("run: [python3, -u, -m, torch.distributed.run, t.py]", "torch.distributed.run"),
        ("run: cd x && A=1 accelerate launch t.py", "launcher: none"),
        ("run: [bash, -c, exec /bin/deepspeed t.py]", "deepspeed"),
        ("run: mpiexec -n 2 t", "`run` starts mpiexec"),
        ("run: t\noptions: {storage: none}", "nothing will outlast the job"),
        ("run: t\nenv: {RANK: 0}", "`env` sets RANK"),
        ("run: t\nenv: {HF_TOKEN: aaaaaaaaaaaaaaaaaaaaaaaa}", "list it under `secrets`"),
        ("run: t\nskip: [other.backends.step]", "this run has no step"),
    ],
)
def test_warnings(planner, recipe, expected):
    [warning] = planner(recipe).warnings
    assert expected in warning


@pytest.mark.parametrize(
    "recipe",
    [
        "run: t $TRAINCTL_OUTPUT_DIR",
        "run: [bash, -c, t $TRAINCTL_OUTPUT_DIR]",
        "run: [t, {expand: '${TRAINCTL_OUTPUT_DIR}/$$HOME'}]",
        "run: [./my tools/t, $RANKING]",
        "run: [torchrun, t.py]\nlauncher: none",
        "run: [python, t.py, --strategy, deepspeed, 'a; srun']",
        "run: t\nmounts: {m: /m}\noutput_root: m\noptions: {storage: none}",
    ],
)
def test_no_false_warnings(planner, recipe):
    assert planner(recipe).warnings == ()


def test_a_second_command_after_the_dashes_draws_a_warning(planner):
    [warning] = planner("run: [python3, a.py]", args=["python3", "b.py"]).warnings
    assert "python3 is named twice" in warning
