"""Files in the .gitignore format, for the cases where git is not the one to read them."""

from __future__ import annotations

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

    def ignores(self, path: str) -> bool:
        """A folder's path ends in a slash."""
        for folder, spec in self.specs:
            verdict = spec.check_file(path[len(folder) :]).include
            if verdict is not None:
                return verdict
        return False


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
