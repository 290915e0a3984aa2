"""`exec`: entering a running job's environment and directory."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from typing import NamedTuple, Sequence

from ..logs.secrets import TOKEN, Masker, read_secrets
from ..protocol.codec import Json, decode, encode


class Whereabouts(NamedTuple):
    """Where a member keeps what its visitors need."""

    secrets: str
    sealed: str | None
    scratch: str
    spool: str
    output_dir: str
    blobs: tuple[str, ...]


class Saved(NamedTuple):
    """Where a job's processes run, and with what variables, less the secrets' values."""

    cwd: str
    env: Json
    names: tuple[str, ...]
    """Those of the secrets."""
    port: int
    where: Whereabouts


class Context(NamedTuple):
    """What `exec` needs of a running job: its variables, and the way to its coordinator."""

    env: dict[str, str]
    port: int
    token: str
    where: Whereabouts


def context_path(work: str, run_id: str, node: int) -> str:
    return os.path.join(work, f".context-{run_id}-{node}")


def guests_work(work: str) -> str:
    """The `--work` of the runs in a hold."""
    return os.path.join(work, "guest")


def save_context(path: str, context: Saved, masker: Masker) -> None:
    env = {name: masker.hide(text) for name, text in context.env.items()}
    context = context._replace(env={name: env[name] for name in env if name not in context.names})
    with contextlib.suppress(OSError):
        with open(os.open(path + "~", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(encode(context), file)
        os.replace(path + "~", path)


def load_context(path: str) -> Context | None:
    """Also moves to the job's directory. Where no job runs, it says so and gives None."""
    try:
        with open(path) as file:
            saved = decode(Saved, json.load(file))
        secrets = read_secrets(saved.where.secrets, saved.names, saved.where.sealed)
        os.chdir(saved.cwd)
    except OSError:
        print(
            "trainctl: the job is not running on this node; see `trainctl status`", file=sys.stderr
        )
        return None
    masker = Masker(secrets)
    env = {name: masker.reveal(text) for name, text in saved.env.items()}
    env.update({name: secrets[name] for name in saved.names if name in secrets})
    return Context(env, saved.port, secrets.get(TOKEN, ""), saved.where)


def enter(context: Context, command: Sequence[str]) -> int:
    env = dict(context.env)
    env.update({name: os.environ[name] for name in ("TERM",) if name in os.environ})
    command = command or ["bash"]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        print(f"trainctl: {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
