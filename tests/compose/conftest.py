from network.conftest import _isolated  # noqa: F401
from text.conftest import tiny, token_cache  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--matrix", action="store_true", help="run every cell, not a slice")
