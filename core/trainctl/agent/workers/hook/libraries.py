"""Telling installed libraries from the user's own modules."""

from __future__ import annotations

import contextlib
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_SITES = ("/site-packages/", "/dist-packages/")
_CLOCK_SLACK = 0.1
"""Seconds. A file's time comes from a coarser clock."""


class Libraries:
    """The judge of whose a module is. Those of the standard library are nobody's."""

    def __init__(self) -> None:
        self._standard = os.path.dirname(os.__file__) + "/"
        self._code = os.environ.get("TRAINCTL_CODE_DIR", "") + "/"
        self._projects: dict[str, set[str]] = {}

    def is_installed(self, spec: ModuleSpec) -> bool:
        path = _path(spec)
        site = site_of(path)
        if site and site not in self._projects:
            self._projects[site] = _files_of_local_projects(site)
        return bool(site) and path[len(site) :] not in self._projects[site]

    def is_users(self, spec: ModuleSpec, since: float) -> bool:
        """A module that was written after `since` is one that a library has generated."""
        path = _path(spec)
        if not path or self.is_installed(spec):
            return False
        if site_of(path):
            return True
        if path.startswith(self._standard) or "/lib-dynload/" in path:
            return False
        with contextlib.suppress(OSError):
            return path.startswith(self._code) or os.stat(path).st_mtime < since - _CLOCK_SLACK
        return True


def site_of(path: str) -> str:
    """The folder of installed packages that holds it, if any."""
    return next((path.rpartition(name)[0] + name for name in _SITES if name in path), "")


def _path(spec: ModuleSpec) -> str:
    return (spec.origin or "") if spec.has_location else ""


def _files_of_local_projects(site: str) -> set[str]:
    """What `pip install .` put there is the user's own code too."""
    files: set[str] = set()
    for name in os.listdir(site) if os.path.isdir(site) else ():
        if not name.endswith(".dist-info"):
            continue
        with contextlib.suppress(OSError), open(f"{site}{name}/direct_url.json", "rb") as origin:
            # Conda's packages name the folder in which they were built, on another machine.
            text = os.fsdecode(origin.read())
            if '"dir_info"' in text and _installer(site + name) != b"conda":
                with open(f"{site}{name}/RECORD", "rb") as record:
                    files.update(os.fsdecode(line.partition(b",")[0]) for line in record)
    return files


def _installer(metadata: str) -> bytes:
    with contextlib.suppress(OSError), open(metadata + "/INSTALLER", "rb") as file:
        return file.read().strip()
    return b""
