from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import click

from trainctl.cli.job_options import JobCommand, words_after_dashes
from trainctl.cli.output import print_json, say
from trainctl.cli.run_options import json_flag
from trainctl.config.layers import default_name
from trainctl.config.recipe import DEFAULT_NAMES, find_recipe
from trainctl.errors import UsageError
from trainctl.templating import render_template

_SCRIPTS = ("train.py", "main.py", "pretrain.py", "finetune.py", "run.py")
_HELLO = "import os; print('hello from rank', os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])"


@click.command("init", cls=JobCommand)
@click.argument("folder", required=False, default=".", type=click.Path(file_okay=False))
@click.option("--force", is_flag=True, help="Replace the recipe that is there.")
@json_flag
def command(folder: str, force: bool, as_json: bool) -> None:
    """Write a starter recipe.

    Words after -- are its command. With none, it runs the folder's train.py, or says hello.
    In a uv project, the recipe enters its locked environment.
    """
    project = Path(os.path.abspath(folder))
    path = find_recipe(project) or project / DEFAULT_NAMES[0]
    words = words_after_dashes() or _guess_command(project)
    text = render_template(
        "trainctl.config",
        "starter.yaml.j2",
        name=_scalar(default_name(project)),
        uv=all((project / name).is_file() for name in ("pyproject.toml", "uv.lock")),
        run=", ".join(map(_scalar, words)),
    )
    try:
        project.mkdir(parents=True, exist_ok=True)
        with open(path, "w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists; edit it, or replace it with --force") from None
    say(
        f"wrote {os.path.relpath(path)}; see what it does with `trainctl plan`, then `trainctl run`"
    )
    if as_json:
        print_json({"path": str(path), "run": list(words)})


def _guess_command(project: Path) -> Sequence[str]:
    script = next((name for name in _SCRIPTS if (project / name).is_file()), None)
    return ("python3", script) if script else ("python3", "-c", _HELLO)


def _scalar(text: str) -> str:
    """The text as YAML, in quotes only where a list needs them."""
    if re.fullmatch(r"-*[\w./][\w./=+-]*", text, re.ASCII) and text.lower() != "null":
        return text
    if not text.isprintable() and re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{text!r} is not UTF-8, which a recipe must be")
    escaped = (
        c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False)
    )
    return "".join(escaped)
