"""Tools for testing a plugin, above all a scheduler. They need pytest."""

import pytest

pytest.register_assert_rewrite("trainctl.testing.conformance", "trainctl.testing.around_runs")

from trainctl.testing.conformance import Conformance  # noqa: E402
from trainctl.testing.fixtures import sandbox  # noqa: E402
from trainctl.testing.harness import Harness  # noqa: E402
from trainctl.testing.sandboxes import Sandbox, eventually  # noqa: E402

__all__ = ["Conformance", "Harness", "Sandbox", "eventually", "sandbox"]
