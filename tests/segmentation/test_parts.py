"""The parts of a segmentation, against numbers worked out by hand or by scikit-learn."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, jaccard_score

from potluck.core.errors import InputError
from potluck.core.reducers import Sum
from potluck.core.run_warnings import WarningLog, listening
from potluck.engine.recipes.parsing import parse_recipe
from potluck.tasks.segmentation.classes import IGNORED, SEVERAL_WHITES, MaskClasses
from potluck.tasks.segmentation.grid import WorkingGrid, count_geometries
from potluck.tasks.segmentation.patches import cut_patch, find_landmarks
from potluck.tasks.segmentation.scores import score_case


def grid_of(*sites, size=None, spacing=None, patch=None):
    """Each site is a list of (size, spacing)."""
    total = None
    for images in sites:
        facts = [SimpleNamespace(channels=1, size=own, spacing=steps) for own, steps in images]
        total = Sum().merge(total, count_geometries(facts))
    return WorkingGrid.choose(total, size, spacing, patch)


def test_scores_match_scikit_learn_and_skip_ignored_pixels_and_absent_classes():
    rng = np.random.default_rng(0)
    truth, predicted = rng.choice([0, 1, 3, IGNORED], (6, 7, 8)), rng.choice([0, 1, 3], (6, 7, 8))
    scores = score_case(truth, predicted, ["background", "a", "absent", "b"])
    pair = truth[truth != IGNORED], predicted[truth != IGNORED]
    expected = {}
    for kind, score in (("dice", f1_score), ("iou", jaccard_score)):
        a, b = score(*pair, labels=[1, 3], average=None)
        expected |= {kind: (a + b) / 2, f"{kind}_a": a, f"{kind}_b": b}
    assert scores == pytest.approx(expected)
    empty = np.zeros((2, 2), int)
    assert score_case(empty, empty, ["background", "a"]) == {}
    assert score_case(empty, empty + 1, ["background", "a"]) == {"dice": 0, "iou": 0}


def test_sites_agree_on_the_median_spacing_and_a_patch_that_holds_the_median_image():
    grid = grid_of([((20, 60, 60), (2, 0.5, 0.5))], [((10, 35, 35), (4, 1, 1))] * 2)
    assert (grid.spacing, grid.patch) == ([4, 1, 1], [10, 36, 36])
    assert grid.size_for((20, 60, 60), (2, 0.5, 0.5)) == [10, 30, 30]
    assert grid.size_for((300, 300, 300), (4.02, 1, 1)) == [300, 300, 300]
    assert grid.strides() == [[1, 2, 2], [1, 2, 2]]


def test_every_chosen_patch_is_affordable_and_can_be_halved_as_the_unet_does():
    rng = np.random.default_rng(0)
    for axes in [2, 3] * 40:
        size, spacing = rng.integers(2, 700, axes).tolist(), rng.uniform(0.3, 6, axes).tolist()
        grid = grid_of([(size, spacing)])
        assert np.prod(grid.patch) <= 1.6 * (96**3 if axes == 3 else 256**2)
        for levels in (None, 2, 7):
            strides = grid.strides(levels)
            assert len(strides) == levels - 1 if levels else strides
            assert not (np.array(grid.patch) % np.prod(strides, axis=0)).any()


@pytest.mark.parametrize(
    ("images", "settings", "message"),
    [
        ([((8, 8), None), ((8, 8, 8), (1, 1, 1))], {}, "1 flat images and 1 volumes"),
        ([((8, 8), None)], {"spacing": [1]}, "do not record their spacing"),
        ([((8, 8), None)], {"patch": [4, 4, 4]}, "task.patch_size has 3 numbers"),
    ],
)
def test_a_grid_that_cannot_be_is_refused(images, settings, message):
    with pytest.raises(InputError, match=message):
        grid_of(images, **settings)


def test_spellings_of_white_are_one_class_unless_a_mask_has_two_of_them():
    classes = MaskClasses.found({"0": 9, "1": 3, "255": 6}, [])
    for white in (1, 255, 65535):
        assert classes.numbered(np.array([0, white]), "").tolist() == [0, 1]
    with pytest.raises(InputError, match="values that are no class: 255"):
        MaskClasses.stated({"box": [1]}, []).numbered(np.array([0, 1, 255]), "")
    assert classes.as_values(np.array([0, 1])).tolist() == [0, 255]
    assert len(MaskClasses.found({"0": 9, "128": 3, "255": 6}, [])) == 3
    counts = {"0": 9, "1": 9, "255": 9, SEVERAL_WHITES: 9}
    with listening((warnings := WarningLog()).add):
        assert len(MaskClasses.found(counts, [])) == 3
        MaskClasses.found({"0": 30, "1": 30, "7": 1}, [])
    assert "task.ignore = 255" in warnings.texts[0]
    assert "only one person, and is taken for a class: 7" in warnings.texts[1]
    outlined = MaskClasses.found({"0": 9, "1": 9, "255": 9}, [255])
    assert outlined.numbered(np.array([0, 1, 255]), "").tolist() == [0, 1, IGNORED]


@pytest.mark.parametrize("flip", ["none", "left-right", "all"])
def test_a_patch_keeps_its_pixels_with_their_classes_and_often_finds_a_small_object(flip):
    torch.manual_seed(0)
    mask = torch.zeros(5, 200, 200, dtype=torch.uint8)
    mask[1, 198, 3], mask[2, 198, 4] = 1, 2
    landmarks, found, orders = torch.from_numpy(find_landmarks(mask.numpy())), 0, set()
    for _ in range(90):
        pixels, classes = cut_patch(mask[None].float(), mask, landmarks, (8, 8, 8), flip)
        assert torch.equal(pixels[0].round(), classes.float())  # the padding rounds to 0
        if (classes > 0).sum() == 2:
            found += 1
            orders.add(tuple(((classes == 2).nonzero() - (classes == 1).nonzero())[0].tolist()))
    assert 18 <= found <= 45
    assert len(orders) == {"none": 1, "left-right": 2, "all": 4}[flip]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": {"classes": {"a": 1, "b": [1, 2]}}}, "the value 1 has two meanings"),
        ({"task": {"classes": {"a": 0}}}, "the value 0 has two meanings"),
        ({"task": {"classes": {"a": "#ffffff"}, "ignore": 255}}, "the value 255 has two"),
        ({"task": {"spacing": 1, "image_size": 8}}, "not both"),
        ({"task": {"mask": "Image"}}, "the same column"),
        ({"model": {"hidden": [8]}}, "two levels or more"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(changes, message, tmp_path):
    tables = changes | {"task": {"kind": "segmentation"} | changes.get("task", {})}
    with pytest.raises(InputError, match=message):
        parse_recipe(tables, tmp_path)


def test_epochs_take_the_place_of_the_default_steps(tmp_path):
    task = {"task": {"kind": "segmentation"}}
    assert parse_recipe(task, tmp_path).local.steps
    assert parse_recipe(task | {"local": {"epochs": 2}}, tmp_path).local.steps is None
