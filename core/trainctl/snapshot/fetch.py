"""Turn a git URL and ref into a checkout of one commit, kept in the state folder."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path
from urllib.parse import quote, unquote

from trainctl.errors import UsageError
from trainctl.snapshot.git import GitError, redact_url, run_git, split_login
from trainctl.snapshot.lfs import fetches_lfs
from trainctl.snapshot.store import private_folder


def fetch(url: str, ref: str | None, home: Path) -> Path:
    """A checkout with its submodules, in a folder that is named by the commit and never changes."""
    remote = _Remote(url)
    ref = ref or "HEAD"
    for what, value in (("URL", remote.url), ("ref", ref)):
        if not value or value.startswith("-") or not value.isprintable():
            raise UsageError(f"{value!r} is not a git {what}")
    # A checkout that was made without LFS holds pointers.
    key = remote.url + "\0lfs" * fetches_lfs(private_folder(home, "cache", "git"))
    cache = private_folder(home, "cache", "git", hashlib.sha256(key.encode()).hexdigest())
    try:
        checkout = _find_or_clone(remote, ref, cache)
    except GitError as error:
        raise UsageError(
            f"cannot fetch {ref!r} from {redact_url(url)}: {remote.mask(str(error))}\n"
            "Check the URL and the ref, and that `git clone` of it works without a prompt."
        ) from None
    os.utime(checkout)
    return checkout


class _Remote:
    """A repository whose credentials git learns anew for each command, and so never stores."""

    def __init__(self, url: str) -> None:
        self.url = os.path.abspath(url) if os.path.exists(url) else redact_url(url)
        # The commit's own bytes are wanted, whatever the user's hooks and line endings are.
        self._settings = ["core.autocrlf=false", f"core.hooksPath={os.devnull}"]
        self._secrets: list[str] = []
        scheme, login, rest = split_login(url)
        if login and "ssh" not in scheme.lower():
            host = rest.partition("/")[0]
            user, colon, password = login.partition(":")
            parts = [quote(unquote(part), safe="") for part in (user, password)]
            self._settings.append(
                f"url.{scheme}{colon.join(parts)}@{host}/.insteadOf={scheme}{host}/"
            )
            if colon:  # Or the user's credential helper would save the password.
                self._settings.append(f"credential.{scheme}{host}.helper=")
            self._secrets = [*parts, user, password, unquote(user), unquote(password)]

    def git(self, folder: Path, *arguments: str) -> str:
        options = [word for setting in self._settings for word in ("-c", setting)]
        return run_git([*options, *arguments], folder).strip()

    def mask(self, message: str) -> str:
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            message = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", message)
        return message


def _find_or_clone(remote: _Remote, ref: str, cache: Path) -> Path:
    commit = ref.lower()
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", commit):
        ref, commit = _look_up(remote, ref, cache)
    cached = list(cache.glob(commit + "*"))
    if len(cached) == 1:
        return cached[0]

    scratch = Path(tempfile.mkdtemp(prefix=".tmp-", dir=cache))
    try:
        checkout = cache / _clone(remote, ref, commit, scratch)
        try:
            scratch.rename(checkout)
        except OSError:
            if not checkout.is_dir():  # Otherwise another submitter was quicker.
                raise
        return checkout
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _look_up(remote: _Remote, ref: str, folder: Path) -> tuple[str, str]:
    """The ref's full name and its commit. A short commit is returned as it is."""
    lines = remote.git(folder, "ls-remote", "--", remote.url, ref, ref + "^{}").splitlines()
    commits = {name: commit for commit, _, name in (line.partition("\t") for line in lines)}
    for name in (ref, f"refs/{ref}", f"refs/tags/{ref}", f"refs/heads/{ref}"):
        if name in commits:
            return name, commits.get(name + "^{}", commits[name])
    if re.fullmatch(r"[0-9a-fA-F]{4,}", ref):
        return ref, ref.lower()
    raise GitError("there is no such branch, tag or commit")


def _clone(remote: _Remote, ref: str, commit: str, folder: Path) -> str:
    remote.git(folder, "init", "--quiet", "--template=")
    remote.git(folder, "remote", "add", "origin", remote.url)
    fetch_command = ("fetch", "--quiet", "--no-auto-gc", "--no-recurse-submodules")
    try:
        remote.git(folder, *fetch_command, "--depth=1", "--no-tags", "origin", ref)
        revision = "FETCH_HEAD"
    except GitError:
        # A short commit can only be found in the history, and some servers send nothing less.
        remote.git(folder, *fetch_command, "--tags", "origin")
        revision = commit
    try:
        commit = remote.git(folder, "rev-parse", "--verify", "--quiet", revision + "^{commit}")
    except GitError:
        raise GitError("there is no such branch, tag or commit") from None
    remote.git(folder, "checkout", "--quiet", "--detach", commit)
    if (folder / ".gitmodules").exists():
        remote.git(folder, "submodule", "--quiet", "update", "--init", "--recursive")
    return commit
