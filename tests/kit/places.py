import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"


def missing(reason):
    """Skip, except in CI, where a test that silently stopped running would go unnoticed."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
