from local.conftest import harness  # noqa: F401
