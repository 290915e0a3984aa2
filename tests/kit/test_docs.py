"""The manual's commands run, its links lead somewhere and its tables are current."""

import re
import shlex
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import click
import pytest

from kit.pages import ALL_PAGES, COOKBOOK, MANUAL, anchors, blocks, links, trainctl_commands
from kit.places import ROOT
from kit.reader import follow, script_of
from trainctl import Backend, Registry, UsageError
from trainctl.cli import main
from trainctl.config.keys import keys_of_all
from trainctl.config.schema import recipe_schema
from trainctl.planning.resolve.backend_layers import option_classes


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@each([page for page in MANUAL if script_of(page) and page != COOKBOOK])
def test_a_reader_can_follow_the_page(page, sandbox):
    done = follow(page, sandbox)
    assert done.returncode == 0, done.stdout


def test_a_failing_command_fails_its_page(sandbox):
    page = sandbox.root / "page.md"
    page.write_text('```text title="a/b"\nit\'s\n```\n```sh\ncat a/b\nfalse\necho on\n```\n')
    done = follow(page, sandbox)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "it's")


def parse(arguments):
    """Raise if the command line would be refused, without running it."""
    group = click.Context(main, info_name="trainctl")
    if arguments[0].startswith("-") or {"-h", "--help"} & set(arguments[:2]):
        return
    name, command, rest = main.resolve_command(group, arguments)
    given = command.make_context(name, rest, parent=group).params
    registry = Registry()
    backends = [found.value for found in registry.all(Backend)]
    if given.get("backend"):
        backends = [registry.find(Backend, given["backend"]).value]
    options = keys_of_all(kind for b in backends for kind in option_classes(b, registry))
    for flag, known in (("options", options), ("overrides", recipe_schema({})["properties"])):
        for pair in given.get(flag, ()):
            if re.split("[.=]", pair)[0] not in known:
                raise UsageError(f"unknown key in {pair}")


@each([page for page in ALL_PAGES if any(b.language == "console" for b in blocks(page))])
def test_commands_for_clusters_are_well_formed(page):
    for block in blocks(page):
        for arguments in trainctl_commands(block.text) if block.language == "console" else ():
            try:
                parse(arguments)
            except (click.UsageError, UsageError) as error:
                pytest.fail(f"{page.name}:{block.line}: trainctl {shlex.join(arguments)}: {error}")


@pytest.mark.parametrize(
    "line",
    [
        "trainctl start",
        "trainctl logs --folow | tail",
        "id=$(trainctl run \\\n  --detatch)",
        "A=1 trainctl run -b slurn",
        "trainctl run -b slurm -o namespace=x  # a comment",
        "trainctl run --set node=2",
    ],
)
def test_a_wrong_command_is_noticed(line):
    (arguments,) = trainctl_commands(f"$ {line}\ntrainctl prints this\n")
    with pytest.raises((click.UsageError, UsageError)):
        parse(arguments)


@each(ALL_PAGES)
def test_links_resolve(page):
    broken = []
    for link in links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        path = page.parent / unquote(url.path) if url.path else page
        has_anchor = url.fragment and path.suffix == ".md"
        if not path.exists() or (has_anchor and url.fragment not in anchors(path)):
            broken.append(link)
    assert broken == []


def test_generated_tables_are_current():
    command = [sys.executable, ROOT / "docs/generate.py", "--check"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_manual_lists_the_variables_that_a_job_gets(sandbox):
    sandbox.recipe(setup=["env"], run=["env"], finalize=["env"])
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(commit, shell=True, cwd=sandbox.project, env=sandbox.env, check=True)
    seen = set(re.findall(r"\] (TRAINCTL_\w+)=", sandbox.cli("run", code=0).stdout))
    listed = set(re.findall(r"`(TRAINCTL_\w+)`", (ROOT / "docs/recipes.md").read_text()))
    assert seen - sandbox.env.keys() == listed - {"TRAINCTL_LAUNCH"}
