"""Jinja2, set up for scripts: an undefined name is an error, and `quote` keeps text as text."""

from __future__ import annotations

import shlex
from typing import Any


def render_template(package: str, name: str, /, **values: Any) -> str:
    """Fill in `templates/<name>` of a package. HTML is escaped; `| quote` makes one shell word."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html", "html.j2"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    return environment.get_template(name).render(values)
