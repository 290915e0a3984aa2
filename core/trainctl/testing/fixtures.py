"""Import these into a conftest.py."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from trainctl.testing.sandboxes import Sandbox


@pytest.fixture
def sandbox(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Sandbox]:
    """A sandbox whose environment and project folder the test's own process has too."""
    box = Sandbox(tmp_path, os.environ)
    for name in os.environ.keys() - box.env.keys():
        monkeypatch.delenv(name)
    for name, value in box.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(box.project)
    yield box
    box.close()
