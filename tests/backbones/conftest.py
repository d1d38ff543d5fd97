from functools import cache

import pytest

from potluck.engine.recipes.reading import overlay


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """From "dinov2", "vit", "resnet" or "timm" to the folder of a tiny model."""
    from backbones.tiny import write_model

    return cache(lambda kind: write_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A folder that has a folder of labelled images for each of two sites, and one for testing."""
    from backbones.tiny import write_images

    folder = tmp_path_factory.mktemp("colours")
    for seed, name in enumerate(("north", "south", "test")):
        write_images(folder / name, seed)
    return folder


@pytest.fixture
def tables(tiny_backbone, colours):
    """From a kind of tiny model, and changes, to a short recipe."""

    def make(kind, **changes):
        sites = {"north": "north", "south": "south"}
        plain = {
            "rounds": 2,
            "device": "cpu",
            "precision": "fp32",
            "data": {"root": str(colours), "sites": sites, "validation": 0, "test": "test"},
            "task": {"kind": "classification"},
            "model": {"name": str(tiny_backbone(kind)) if kind else "cnn"},
            "local": {"batch_size": 6},
        }
        return overlay(plain, changes)

    return make


@pytest.fixture(autouse=True)
def feature_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("POTLUCK_CACHE", str(folder))
    return folder / "features"
