"""How much memory this node's processes may still take."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterator

_ROOT = "/sys/fs/cgroup"


def free_memory() -> int | None:
    """Bytes, with the file cache counted as free; None where the system does not say."""
    free = [1024 * int(n) for n in re.findall(r"MemAvailable: *(\d+)", _read("/proc/meminfo"))]
    for folder, limit_file, usage_file, cache_rows in _control_groups():
        limit, usage = (_read(f"{folder}/{name}").strip() for name in (limit_file, usage_file))
        if limit.isdigit() and usage.isdigit():
            cache = re.findall(rf"(?m)^{cache_rows} (\d+)", _read(f"{folder}/memory.stat"))
            free.append(int(limit) - int(usage) + sum(map(int, cache)))
    return min(free, default=None)


def _control_groups() -> Iterator[tuple[str, str, str, str]]:
    """This process's and those above it, each with the names that its version uses."""
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            root = f"{_ROOT}/memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file")
        elif not controllers:
            root, names = _ROOT, ("memory.max", "memory.current", "(?:in)?active_file")
        else:
            continue
        while path != "/":
            yield (root + path, *names)
            path = os.path.dirname(path) or "/"
        yield (root, *names)


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read()
    return ""
