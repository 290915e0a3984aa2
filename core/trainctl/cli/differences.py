"""What tells runs of one name apart, in few enough characters for a column."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from trainctl.model.status import RunInfo
from trainctl.runs.wording import command, printable

_LONGEST_PART = 20
# Each run is compared with this many of its neighbours, so that a long listing stays quick.
_NEIGHBOURS = 50
_SHOWN_ELSEWHERE = ("run", "name", "nodes", "labels")


class _Part(NamedTuple):
    """A flag with its value, a label, a setting, or another word of the command."""

    text: str
    position: int = 0
    """Among the other words, whose order matters; for a flag, how often it came before."""


def summaries(
    runs: Sequence[RunInfo], width: int, descriptions: Sequence[Mapping[str, Any] | None] = ()
) -> list[str]:
    """For each run, how it differs from its namesakes, or else its command.

    A summary is wider than `width` only where two runs would otherwise look alike.
    """
    parts = [[*_parts(run), *_settings(told)] for run, told in zip_longest(runs, descriptions)]
    sets = [frozenset(own) for own in parts]
    texts = []
    for index, run in enumerate(runs):
        near = range(max(index - _NEIGHBOURS, 0), min(index + _NEIGHBOURS, len(runs)))
        rivals = {sets[n] for n in near if runs[n].name == run.name and runs[n].command}
        text = _difference(parts[index], rivals - {sets[index]}, width)
        texts.append(text or shortened(printable(" ".join(_words(run))), width))
    return texts


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: max(width - 3, 0)] + "..."


def _words(run: RunInfo) -> list[str]:
    return " ".join(command(run)).split()  # A script's words count one by one.


def _parts(run: RunInfo) -> list[_Part]:
    texts: list[str] = []
    for word in _words(run):
        flag = texts[-1] if texts else ""
        if _is_flag(flag) and " " not in flag and "=" not in flag and not _is_flag(word):
            texts[-1] += f" {word}"
        else:
            texts.append(word)
    before: Counter[str] = Counter()
    parts = []
    for text in texts:
        kind = text.replace("=", " ").split()[0] if _is_flag(text) else ""
        parts.append(_Part(printable(text), before[kind]))
        before[kind] += 1
    labels = (f"{name}={value}" for name, value in (run.labels or {}).items())
    return [*parts, *(_Part(printable(label)) for label in labels)]


def _settings(description: Mapping[str, Any] | None) -> Iterator[_Part]:
    """The recipe's keys and the options, each as `--set` or `-o` would give it."""

    def flattened(name: str, value: Any) -> Iterator[_Part]:
        if isinstance(value, dict):
            for key, item in value.items():
                if key not in ("origin", *(() if name else _SHOWN_ELSEWHERE)):
                    yield from flattened(f"{name}.{key}".lstrip("."), item)
        elif isinstance(value, list):
            for item in value:
                yield from flattened(name, item)
        elif value is not None:
            yield _Part(printable(f"{name.removeprefix('env.')}={value}"))

    for group in ("recipe", "options"):
        yield from flattened("", (description or {}).get(group))


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word.lstrip("-")[:1].isalpha()


def _difference(own: Sequence[_Part], rivals: set[frozenset[_Part]], width: int) -> str:
    """The parts that set it apart from some rival, rarest first, and then those that fit."""
    if not rivals:
        return ""
    shared = {part: sum(part in rival for rival in rivals) for part in own}
    differing = sorted((p for p in own if shared[p] < len(rivals)), key=shared.__getitem__)
    others = {part.text for rival in rivals for part in rival}
    chosen: dict[_Part, str] = {}
    alike = rivals
    for part in differing:
        if any(part not in rival for rival in alike):
            chosen[part] = _where_it_differs(part.text, others)
            alike = {rival for rival in alike if part in rival}
    for part in differing:
        if len(" ".join([*chosen.values(), part.text])) <= width:
            chosen.setdefault(part, part.text)
    return " ".join(chosen[part] for part in dict.fromkeys(own) if part in chosen)


def _where_it_differs(text: str, others: set[str]) -> str:
    """A long text's start, and the stretches at which it parts from those that start alike."""
    if len(text) <= _LONGEST_PART:
        return text
    forks = {len(os.path.commonprefix([text, other])) for other in others - {text}}  # noqa: RUF071
    kept = set(range(8)).union(*(range(fork - 4, fork + 6) for fork in forks))
    marked = "".join(letter if at in kept else "\0" for at, letter in enumerate(text))
    short = "...".join(filter(None, marked.split("\0"))) + "..." * marked.endswith("\0")
    return min(text, short, key=len)
