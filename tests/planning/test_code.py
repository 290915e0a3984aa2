import trainctl


def test_outputs_and_secrets_files_are_never_snapshotted(planner):
    for name in ("app/train.py", "app/ckpt/big", "app/token", "results/project/earlier/big"):
        planner.sandbox.write(name, "x")
    recipe = "run: t\ncode: {cwd: app}\npersist: [ckpt]\noutput_root: results"
    recipe += "\nsecrets: {KEY: {file: app/token}}"
    assert planner(recipe, backend="local").code.files == 2  # The script and the recipe.


def test_the_home_folders_hidden_files_are_never_snapshotted(sandbox):
    for name in (".ssh/id", ".netrc", ".work/train.py", "app/.flake8"):
        (sandbox.home / name).parent.mkdir(exist_ok=True)
        (sandbox.home / name).write_text("x")
    plan = trainctl.plan(trainctl.Recipe({"run": "t"}, sandbox.home))
    assert plan.code.files == 1
    assert "all of your home folder" in plan.warnings[0]
    plan = trainctl.plan(trainctl.Recipe({"run": "t"}, sandbox.home / ".work"))
    assert (plan.code.files, plan.warnings) == (1, ())


def test_a_git_path_starts_from_the_recipe(sandbox):
    sandbox.write("recipes/library/a.py", "x")
    for command in (["init"], ["add", "."], ["commit", "-m", "a"]):
        sandbox.git(*command, folder=sandbox.project / "recipes/library")
    recipe = sandbox.write("recipes/r.yaml", "run: t\ncode: {git: library}")
    code = trainctl.plan(trainctl.load_recipe(recipe)).code
    assert (code.files, len(code.commits)) == (1, 1)


def test_a_plan_holds_no_git_password(planner):
    plan = planner("run: t\ncode: {git: 'https://me:hunter22@git.invalid/r'}", offline=True)
    assert "hunter22" not in repr(plan)
