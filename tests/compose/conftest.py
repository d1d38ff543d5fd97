from network.conftest import _isolated  # noqa: F401
