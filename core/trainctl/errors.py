"""Expected failures. The command line prints their text, and no traceback."""

from __future__ import annotations

from collections.abc import Iterable


class TrainctlError(Exception):
    """The job could not be run, or its scheduler could not be reached."""

    exit_code = 125


class UsageError(TrainctlError):
    """A bad recipe, target, option or name. Nothing was started."""

    exit_code = 2


class UnreachableError(TrainctlError):
    """The scheduler did not answer. Asking again later may work, so a follower keeps trying."""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    matches = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def unknown(what: str, word: str, known: Iterable[str]) -> str:
    """The message for a name that does not exist: the nearest one, or else all of them."""
    names = sorted(known)
    if match := nearest(word, names):
        return f"unknown {what} {word!r}; did you mean {match!r}?"
    return f"unknown {what} {word!r}; known: {', '.join(names) or 'none'}"
