"""Images are decoded on demand, ahead of time and only once, and that never changes a result."""

import os
import pickle
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from support.runs import tensors
from support.scans import read, save_picture, spots

import potluck
from potluck.core.errors import InputError
from potluck.data import images
from potluck.data.imaging.cells import ImageColumn
from potluck.data.imaging.lazy import LazyArrays

SHAPE = images.ImageShape(3, 40, 40)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POTLUCK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("potluck.data.imaging.lazy._cache_by_process", {})
    return tmp_path / "cache"


@pytest.fixture
def photos(tmp_path):
    for number, (image, label) in enumerate(zip(*spots(24, side=50), strict=True)):
        pixels = (255 * np.dstack([image, image.T, image / 2])).astype(np.uint8)
        save_picture(tmp_path / "photos" / f"c{label}" / f"{number:02}.jpg", pixels[number % 7 :])
    return tmp_path / "photos"


def counting(made):
    def make(index):
        made.append(index)
        return np.full(1000, index, np.uint8), np.full((2, 125), -index, np.float32)

    return make


def test_the_cache_keeps_what_fits_its_limit_and_leaves_no_file(cache, monkeypatch):
    monkeypatch.setenv("POTLUCK_IMAGE_CACHE_GB", "6.5e-6")
    arrays = LazyArrays(5, counting(made := []))
    for index in [*range(5)] * 2:
        ((bytes_, floats),) = arrays.load([index])
        assert (bytes_.tolist(), floats.tolist()) == ([index] * 1000, [[-index] * 125] * 2)
        bytes_[:] = 99
    assert made == [0, 1, 2, 3, 4, 3, 4]
    assert list(cache.iterdir()) == []


def test_a_cache_that_cannot_be_written_is_named_once(cache, caplog):
    cache.touch()
    loaded = LazyArrays(3, counting([])).load([2, 0, 1])
    assert [item[0][0] for item in loaded] == [2, 0, 1]
    assert caplog.text.count("Cannot cache images") == 1


def test_only_the_next_batch_is_decoded_ahead():
    made, is_ahead = [], threading.Event()

    def make(index):
        made.append(index)
        if {3, 1} <= set(made):
            is_ahead.set()
        return (np.array([index]),)

    arrays = LazyArrays(6, make)
    arrays.expect([5, 0, 3, 1, 4, 2])
    arrays.load([5, 0])
    assert is_ahead.wait(60)
    assert sorted(made) == [0, 1, 3, 5]


def test_lazy_images_equal_those_in_memory(photos, monkeypatch):
    rows = read(photos)
    whole = images.read_pixels(rows, "image", SHAPE)
    monkeypatch.setattr(images, "MEMORY_BYTES", 0)
    lazy = images.open_pixels(ImageColumn(rows, "image"), images.PixelFormat(SHAPE))
    assert torch.equal(torch.cat(list(lazy.split(7))), whole)
    some, order = torch.tensor([9, 2, 20]), torch.tensor([4, 0, 26, 0, 1])
    joined = images.join_pixels([images.take_pixels(lazy, some), whole / 255])
    expected = torch.cat([whole[some], whole])[order] / 255
    assert torch.equal(pickle.loads(pickle.dumps(joined))[order], expected)


def test_a_file_that_vanishes_during_a_run_is_named(photos, monkeypatch):
    monkeypatch.setattr(images, "MEMORY_BYTES", 0)
    lazy = images.open_pixels(ImageColumn(read(photos), "image"), images.PixelFormat(SHAPE))
    (photos / "c0" / "02.jpg").unlink()
    with pytest.raises(InputError, match=r"02\.jpg .*no such file"):
        list(lazy.split(4))


def test_a_networks_own_resizing_crops_the_middle(photos):
    form = images.PixelFormat(SHAPE, resize={"to": 45, "filter": "bicubic"})
    resized = Image.open(photos / "c0" / "06.jpg").resize((51, 45), Image.Resampling.BICUBIC)
    pixels = images.read_pixels(read(photos), "image", form)[3].permute(1, 2, 0)
    np.testing.assert_array_equal(pixels, np.asarray(resized)[2:42, 5:45])


@pytest.mark.parametrize(
    "task",
    [
        {"kind": "classification"},
        pytest.param({"kind": "self-supervised", "projector": [8, 4]}, marks=pytest.mark.slow),
    ],
)
def test_neither_memory_nor_cache_nor_workers_change_a_run(photos, tmp_path, monkeypatch, task):
    recipe = {
        "rounds": 2,
        "data": {"path": str(photos), "partition": {"by": "iid", "sites": 2}},
        "task": task | {"image_size": 40},
        "model": {"name": "mlp", "hidden": [4]},
        "local": {"batch_size": 4},
    }
    before = sorted(os.walk(photos))
    in_memory = potluck.run(recipe, out=tmp_path / "a", workers=1, baselines=True)
    monkeypatch.setattr(images, "MEMORY_BYTES", 0)
    monkeypatch.setenv("POTLUCK_IMAGE_CACHE_GB", "5e-5")
    lazy = potluck.run(recipe, out=tmp_path / "b", workers=2, baselines=True)
    torch.testing.assert_close(tensors(tmp_path / "a"), tensors(tmp_path / "b"), rtol=0, atol=0)
    assert lazy.summary["baselines"] == in_memory.summary["baselines"]
    assert sorted(os.walk(photos)) == before
