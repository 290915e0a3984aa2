"""How a plugin says that one setting can overrule another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen
class Route:
    """A way to change what the dotted `key` sets, `through` another. A lock on `key` closes it.

    In a patch, a list of named maps is read as a map. Where both keys end in `.*`, each entry of
    the one map overrules only the entry of that name in the other.
    """

    key: str
    through: str
    part: Callable[[Any], list[Any]] | None = None
    """Picks from the value of `through` the items that bear on `key`; by default all does."""
