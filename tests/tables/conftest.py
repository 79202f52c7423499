from tests.sdk.conftest import _engine, _stack, engine, stack  # noqa: F401
