from functools import cache

import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From an architecture's name to the folder of a tiny model."""
    from text.tiny import write_model

    return cache(lambda kind: write_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(autouse=True)
def token_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("POTLUCK_CACHE", str(folder))
    return folder / "tokens"
