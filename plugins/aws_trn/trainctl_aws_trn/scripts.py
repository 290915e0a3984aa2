"""The text of steps and wrappers."""

from __future__ import annotations

from typing import Any

from trainctl import render_template


def script(name: str, **values: Any) -> str:
    return render_template("trainctl_aws_trn", f"{name}.sh.j2", **values)
