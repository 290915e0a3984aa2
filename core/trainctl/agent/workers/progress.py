"""Reading a trainer's step from what it prints."""

from __future__ import annotations

import re

# `step 12`, `iter: 12`, `global_step=12`, `iteration 12/ 500`; not `ms/step 35` or `per step: 0.4`.
_STEP = (
    rb"(?i)(?<![\w/-])(?<!per )(?:global_)?(?:step|iter|iteration)['\"]?[ :=]+(\d{1,15})(?!\.?\d)"
)
_SEARCHED = 8192


def latest_step(output: bytes) -> int | None:
    """The first step in the last line that has one."""
    for line in reversed(output[-_SEARCHED:].split(b"\n")):
        if match := re.search(_STEP, line):
            return int(match[1])
    return None
