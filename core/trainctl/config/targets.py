"""Find targets: named places to run, kept apart from recipes."""

from __future__ import annotations

import os
from pathlib import Path

from trainctl.config.nodes import Node
from trainctl.config.reader import read_file
from trainctl.errors import UsageError, unknown


def target_files() -> list[Path]:
    """The files that may hold targets. An earlier one's target hides a later one's."""
    if given := os.environ.get("TRAINCTL_TARGETS"):
        return [Path(os.path.expanduser(given))]
    import platformdirs

    system = platformdirs.site_config_dir("trainctl", multipath=True).split(os.pathsep)
    folders = [platformdirs.user_config_dir("trainctl"), *system, "/etc/trainctl"]
    return [Path(folder, "targets.yaml") for folder in dict.fromkeys(folders)]


def load_targets() -> dict[str, Node]:
    targets: dict[str, Node] = {}
    for path in target_files():
        if os.environ.get("TRAINCTL_TARGETS") or os.path.exists(path):
            targets = read_file(path).entries() | targets
    return {name: node for name, node in targets.items() if not name.startswith("x-")}


def load_target(name: str) -> Node:
    targets = load_targets()
    if name not in targets:
        files = ", ".join(map(str, target_files()))
        raise UsageError(f"{unknown('target', name, targets)} (targets are read from {files})")
    return targets[name]
