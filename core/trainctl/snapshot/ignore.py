"""Files in the .gitignore format, for the cases where git is not the one to read them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

from trainctl.errors import UsageError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


class IgnoreRules(NamedTuple):
    """The ignore files that apply in one folder, deepest first, each with its own folder."""

    specs: tuple[tuple[str, GitIgnoreSpec], ...] = ()

    def extended(self, folder: str, file: str) -> IgnoreRules:
        """These rules and those in `file`, if it exists. `folder` is empty or ends in a slash."""
        try:
            with open(file, "rb") as stream:
                data = stream.read()
        except (FileNotFoundError, IsADirectoryError):
            return self
        except OSError as error:
            raise UsageError(f"cannot read {file}: {error.strerror}") from error
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):
            text = data.decode("utf-16", "replace")
        else:
            text = data.decode("utf-8-sig", "surrogateescape")
        return IgnoreRules(((folder, _parse(text)), *self.specs))

    def rule_for(self, path: str) -> tuple[str, str] | None:
        """The folder of the file that ignores a path, and the pattern in it."""
        for folder, spec in self.specs:
            result = spec.check_file(path[len(folder) :])
            if result.index is not None:
                pattern = getattr(spec.patterns[result.index], "pattern", "")
                return (folder, pattern.replace("/**/*", "/**")) if result.include else None
        return None

    def ignores(self, path: str) -> bool:
        """A folder's path ends in a slash."""
        return self.rule_for(path) is not None


class Included:
    """The patterns of `code.include`, as they apply to a tree that goes to `prefix`."""

    def __init__(self, patterns: Sequence[str] = (), prefix: str = "") -> None:
        self.patterns = [_anchored(pattern) for pattern in patterns]
        self._typed = patterns
        self._prefix = prefix
        self._spec = _parse("\n".join(self.patterns)) if patterns else None

    def matches(self, path: str) -> bool:
        return bool(self._spec and self._spec.match_file(self._prefix + path))

    def may_match_in(self, folder: str) -> bool:
        """So that a data set is not crawled for a pattern that names another folder."""
        names = (self._prefix + folder).split("/")[:-1]
        for pattern in self.patterns:
            parts = pattern.removesuffix("/").split("/")
            fixed = itertools.takewhile(lambda part: part != "**", filter(None, parts))
            pairs = zip(names, fixed, strict=False)
            agrees = all("\\" in part or fnmatchcase(name, part) for name, part in pairs)
            if not pattern.startswith("!") and (len(parts) == 1 or agrees):
                return True
        return False

    def unmatched(self, paths: Collection[str]) -> Iterator[str]:
        for typed, pattern in zip(self._typed, self.patterns, strict=True):
            if not pattern.startswith("!") and not any(map(_parse(pattern).match_file, paths)):
                yield typed


def _anchored(pattern: str) -> str:
    return pattern[1:] if pattern.startswith("./") else pattern


def _parse(text: str) -> GitIgnoreSpec:
    import re

    from pathspec import GitIgnoreSpec

    patterns = []
    for line in text.splitlines():
        # pathspec lets `a/**` match the folder itself, which would defeat a later `!a/keep`.
        pattern = line + "/*" if line.endswith("/**") else line
        try:
            GitIgnoreSpec.from_lines([pattern])
        except (ValueError, re.error):
            continue  # In git too, a malformed pattern matches nothing.
        patterns.append(pattern)
    return GitIgnoreSpec.from_lines(patterns)
