"""Watching each module being loaded, with nothing on `sys.meta_path` and no frame of ours shown."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable


def watch(
    before: Callable[[ModuleSpec], ModuleType | None],
    after: Callable[[ModuleSpec, bool], None] = lambda spec, loaded: None,
) -> None:
    """If `before` gives a module, that is the one imported. `after` is told if loading worked."""
    machinery: Any = sys.modules["_frozen_importlib"]
    load = machinery._load_unlocked

    def _load_unlocked(spec: ModuleSpec) -> object:
        if (ready := before(spec)) is not None:
            return ready
        loaded = False
        try:
            module = load(spec)
            loaded = True
            return module
        finally:
            after(spec, loaded)

    # Tracebacks and warnings pass over the frames of that file.
    code = _load_unlocked.__code__
    _load_unlocked.__code__ = code.replace(co_filename=load.__code__.co_filename)
    machinery._load_unlocked = _load_unlocked
