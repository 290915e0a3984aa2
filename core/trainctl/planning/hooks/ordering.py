"""Apply `replaces`, `before`, `after` and `skip` to steps and wrappers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from trainctl.errors import UsageError, nearest
from trainctl.model.items import Step, Wrapper

Item = TypeVar("Item", bound=Step | Wrapper)

_CLOSE = 0.85


class Arranger:
    """The orderer of one plan's steps and wrappers, among which every name is unique.

    A name that is absent may be a step of another backend's, and the same recipe or plugin runs
    there too. So it is an error only when it looks like a misspelling.
    """

    def __init__(
        self, lists: Mapping[str, Sequence[Step | Wrapper]], optional: Iterable[str]
    ) -> None:
        self.warnings: list[str] = []
        self._optional = set(optional)
        self._list_of: dict[str, str] = {}
        seen: dict[str, Step | Wrapper] = {}
        for key, items in lists.items():
            for item in sorted(items, key=lambda item: item.replaces == item.name):
                other = seen.setdefault(item.name, item)
                if other is not item and item.replaces != item.name:
                    raise UsageError(
                        f"{other.origin} and {item.origin} both have a step named {item.name!r}; "
                        f"rename one, or give the later one `replaces: {item.name}`"
                    )
                self._list_of.setdefault(item.name, key)

    def check_named(self, names: Iterable[str], subject: str) -> None:
        for name in names:
            if name not in self._list_of:
                self._absent(name, subject)

    def arrange(self, key: str, items: Sequence[Item], skip: Sequence[str]) -> tuple[Item, ...]:
        for item in items:
            for word in ("replaces", "before", "after"):
                self._check_reference(key, item, word)
        slots = after_replacing(items)
        order = _order(slots)
        return tuple(item for item, names in order if names.isdisjoint(skip))

    def _check_reference(self, key: str, item: Item, word: str) -> None:
        name = getattr(item, word)
        subject = f"{item.origin}: {item.name}: {word}"
        if name is not None and name not in self._list_of:
            self._absent(name, subject)
        elif name is not None and self._list_of[name] != key:
            raise UsageError(f"{subject}: {name!r} is in {self._list_of[name]}, not in {key}")

    def _absent(self, name: str, subject: str) -> None:
        if name in self._optional:
            return
        if match := nearest(name, [*self._list_of, *self._optional], _CLOSE):
            raise UsageError(f"{subject}: unknown step {name!r}; did you mean {match!r}?")
        self.warnings.append(f"{subject}: this run has no step {name!r}")


def after_replacing(items: Sequence[Item]) -> list[tuple[Item, set[str]]]:
    """Each item that is left, with its name and those of the items whose place it took."""
    slots = [(item, {item.name}) for item in items]
    for item in items:
        own = next((i for i, (held, _) in enumerate(slots) if held is item), None)
        others = (i for i, (_, names) in enumerate(slots) if i != own and item.replaces in names)
        if own is not None and (taken := next(others, None)) is not None:
            if item.replaces == item.name == slots[taken][0].replaces and taken > own:
                continue  # That one replaces this one, in its turn.
            slots[taken] = (item, slots[taken][1] | slots[own][1])
            del slots[own]
    return slots


def _order(slots: list[tuple[Item, set[str]]]) -> list[tuple[Item, set[str]]]:
    """Keep the given order, but for the moves that `before` and `after` need."""
    index = {name: i for i, (_, names) in enumerate(slots) for name in names}
    needs: dict[int, set[int]] = {i: set() for i in range(len(slots))}
    pulled: dict[int, list[int]] = {i: [] for i in needs}
    for i, (item, _) in enumerate(slots):
        if item.after in index:
            needs[i].add(index[item.after])
        if item.before in index:
            needs[index[item.before]].add(i)
            pulled[index[item.before]].append(i)

    done: dict[int, None] = {}
    while len(done) < len(slots):
        waiting = [i for i in needs if i not in done]
        # A step that must precede another goes where that one stood.
        wanted = (j for i in waiting for j in _with_pulled(i, pulled, set()))
        ready = next((j for j in wanted if j not in done and needs[j] <= done.keys()), None)
        if ready is None:
            stuck = ", ".join(f"{slots[i][0].name} ({slots[i][0].origin})" for i in waiting)
            raise UsageError(f"`before` and `after` make a circle among {stuck}")
        done[ready] = None
    return [slots[i] for i in done]


def _with_pulled(index: int, pulled: Mapping[int, list[int]], seen: set[int]) -> list[int]:
    if index in seen:
        return []
    seen.add(index)
    return [*(j for i in pulled[index] for j in _with_pulled(i, pulled, seen)), index]
