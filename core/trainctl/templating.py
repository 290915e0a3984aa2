"""Jinja2, set up for scripts: an undefined name is an error, and `quote` keeps text as text."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainctl.home import state_home

if TYPE_CHECKING:
    import jinja2


def render_template(package: str, name: str, /, **values: Any) -> str:
    """Fill in `templates/<name>` of a package. HTML is escaped; `| quote` makes one shell word."""
    environment = _environment(package, state_home() / "cache" / "templates")
    return environment.get_template(name).render(values)


@functools.lru_cache(maxsize=16)
def _environment(package: str, cache: Path) -> jinja2.Environment:
    import jinja2

    with contextlib.suppress(OSError):
        if cache.parent.is_dir():
            cache.mkdir(mode=0o700, exist_ok=True)
    is_usable = os.access(cache, os.W_OK)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        # Compiling a batch script's templates takes longer than sbatch does.
        bytecode_cache=jinja2.FileSystemBytecodeCache(str(cache)) if is_usable else None,
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html", "html.j2"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    return environment
