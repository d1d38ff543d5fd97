"""Segmentations from files to masks. Importing MONAI takes seconds, so most of these are slow."""

import csv
import io
import json
import re
import tomllib
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import torch
from PIL import Image
from support import blobs, runs, scans

import potluck
from potluck.core.errors import InputError
from potluck.engine.recipes.reading import overlay
from potluck.tasks.segmentation.classes import IGNORED
from potluck.tasks.segmentation.scores import dice_and_cross_entropy

# Its first axis points to the head, its second to the right, and its third to the back.
TURNED = np.array([[0, 0.5, 0, 7], [0, 0, -1, 3], [2, 0, 0, -9], [0, 0, 0, 1]])


@pytest.fixture
def pictures(tmp_path):
    blobs.write_pictures(tmp_path / "north", 6, 0)
    blobs.write_pictures(tmp_path / "south", 6, 1, size=(30, 21))
    return blobs.recipe(tmp_path, patch_size=16)


def pixels(path):
    return np.asarray(Image.open(path))


def test_masks_of_volumes_come_back_in_each_input_s_own_geometry(tmp_path):
    blobs.write_volumes(tmp_path / "north", 5)
    blobs.write_volumes(tmp_path / "south", 3, 1, size=(9, 30, 14), affine=TURNED)
    tables = blobs.recipe(tmp_path, intensity=[-500, 520], patch_size=8)
    result = potluck.run(tables, out=tmp_path / "run")
    assert result.metrics["dice_1"] > 0.95 < result.metrics["dice_2"]

    table = potluck.predict(tmp_path / "run", tmp_path / "south", out=tmp_path / "found")
    for row in table.to_pylist():
        found = nibabel.load(tmp_path / "found" / row["file"])
        truth = np.asarray(nibabel.load(tmp_path / "south" / "masks" / row["file"]).dataobj)
        assert np.array_equal(found.affine, TURNED)
        called, actual = np.asarray(found.dataobj) == 2, truth == 2
        assert row["dice_2"] == pytest.approx(
            2 * (called & actual).sum() / (called.sum() + actual.sum())
        )
        assert row["dice_2"] > 0.8
        assert row["mm3_2"] == called.sum()  # a voxel is 2 x 0.5 x 1 mm
    scored = potluck.evaluate(tmp_path / "run", tmp_path / "south")["metrics"]
    assert scored["dice"] == pytest.approx(np.mean(table["dice"]))


@pytest.mark.slow
def test_a_ct_series_with_a_nifti_mask_gets_a_series_of_masks(cli, tmp_path):
    # The affine is that of `save_series` for [column, row, slice], with x and y negated for NIfTI.
    affine = np.array([[-0.8, 0, 0, -7], [0, -0.5, 0, -8], [0, 0, 2.5, 9], [0, 0, 0, 1]])
    for number in range(4):
        grey, mask = blobs.case((6, 12, 15), number)
        series = tmp_path / "north" / "images" / f"ct{number}"
        scans.save_series(series, 4 * grey.astype(np.uint16), PatientID=f"P{number // 2}")
        scans.save_nifti(tmp_path / "north" / "masks" / f"ct{number}.nii", mask.T, affine)
    tables = blobs.recipe(tmp_path, ["north"], intensity=[-1024, -4])
    summary = potluck.run(tables, data={"group": "patient_id"}, out="run").summary
    assert (summary["metrics"]["dice"], summary["evaluated"]["rows"]) == (1, 2)

    assert cli("predict", "run", series, "--out", "found").status == 0
    slices = sorted(
        map(pydicom.dcmread, Path("found", "ct3").iterdir()),
        key=lambda found: found.ImagePositionPatient[2],
    )
    assert np.array_equal([found.pixel_array for found in slices], mask)
    assert [found.ImagePositionPatient for found in slices[:2]] == [[7, 8, 9], [7, 8, 11.5]]


@pytest.mark.slow
def test_init_names_the_classes_of_a_decathlon_task(cli, tmp_path):
    blobs.write_volumes(tmp_path / "task", 2)
    Path("task/images").rename("task/imagesTr")
    Path("task/masks").rename("task/labelsTr")
    labels = {"0": "background", "1": "liver", "2": "cyst/tumour"}
    Path("task/dataset.json").write_text(json.dumps({"labels": labels}))
    assert cli("init", "task").status == 0
    classes = tomllib.loads(Path("recipe.toml").read_text())["task"]["classes"]
    assert classes == {"liver": 1, "cyst-tumour": 2}


@pytest.mark.slow
def test_the_loss_is_monai_s_and_ignored_pixels_get_no_gradient():
    from monai.losses import DiceCELoss

    torch.manual_seed(0)
    logits, classes = torch.randn(2, 3, 5, 6, requires_grad=True), torch.randint(3, (2, 5, 6))
    theirs = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True)
    torch.testing.assert_close(
        dice_and_cross_entropy(logits, classes), theirs(logits, classes[:, None])
    )
    classes[:, 3:] = IGNORED
    (loss := dice_and_cross_entropy(logits, classes)).backward()
    torch.testing.assert_close(loss, theirs(logits[:, :, :3], classes[:, None, :3]))
    assert not logits.grad[:, :, 3:].any()


@pytest.mark.slow
def test_from_init_to_a_report_and_an_export_that_needs_no_potluck(cli, tmp_path, monkeypatch):
    blobs.write_pictures(tmp_path / "north", 10, 0)
    blobs.write_pictures(tmp_path / "south", 10, 1, values=(0, 1))
    assert cli("init", "north", "south", "--set", "rounds=6", "--set", "local.steps=12").status == 0
    assert tomllib.loads(Path("recipe.toml").read_text())["model"]["name"] == "unet"
    checked = cli("check", "recipe.toml", "--draw", "cases.png")
    assert "Patches: 24 x 30" in checked.out, checked.err
    drawn = pixels("cases.png").astype(int)
    is_tinted = drawn[20:276, :, 1] > drawn[20:276, :, 2] + 50
    assert is_tinted[:, 256:512].any()
    assert not is_tinted[:, :256].any()

    ran = cli("run", "recipe.toml", "--out", "run", "--baselines", "--set", "precision=fp32")
    assert ran.status == 0, ran.err
    summary = runs.summary(tmp_path / "run")
    assert summary["metrics"]["dice"] > 0.8 < summary["baselines"]["pooled"]["dice"]
    assert summary["intervals"]["dice"][0] < summary["metrics"]["dice"]
    assert summary["gain"]["metric"] == "dice"
    report = Path("run/report.html").read_text("utf-8")
    assert "Dice score" in report
    assert not re.search(r"data:image/(png|jpeg)|child0", report)

    predicted = cli("predict", "run", "north/images", "--out", "found")
    assert len(list(csv.DictReader(io.StringIO(predicted.out)))) == 10, predicted.err
    assert "not an empty folder" in cli("predict", "run", "north", "--out", "found").err
    assert "--format onnx is for" in cli("export", "run", "graph", "--format", "onnx").err
    assert cli("export", "run", "model").status == 0
    assert "one of these: background (0)" in Path("model/MODEL_CARD.md").read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", Path("model/README.md").read_text("utf-8"), re.S)[1]
    Path("model/network.py").rename("model/exported_unet.py")  # `network` is a package of tests
    code = re.sub(r"inputs = .*", "", code).replace("from network", "from exported_unet")
    names = {"inputs": torch.tensor(pixels("north/images/child0_0.png"))[None, None] / 255}
    monkeypatch.syspath_prepend(tmp_path / "model")
    monkeypatch.chdir("model")
    exec(code, names)
    assert np.array_equal(names["classes"][0], pixels(tmp_path / "found/child0_0.png") > 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "suffix", "task"),
    [
        ((0, 255), "jpg", {}),
        ((0, 255), "png", {"classes": {"box": 1}, "image_size": [48, 60]}),
        ((0, 255, 128), "png", {"classes": {"bright": 255, "dark": 128}}),
        (((0, 0, 0), (0, 0, 255), (255, 0, 0)), "png", {}),
        ((3, 1), "png", {"classes": {"background": 3, "box": 1}}),
    ],
)
def test_masks_are_read_and_written_as_people_save_them(tmp_path, values, suffix, task):
    blobs.write_pictures(tmp_path / "north", 4, 0, values, suffix)
    result = potluck.run(blobs.recipe(tmp_path, ["north"], **task), out=tmp_path / "run")
    assert result.metrics["dice"] > 0.99
    potluck.predict(tmp_path / "run", tmp_path / "north" / "images", out=tmp_path / "found")
    written = (0, 1) if task.get("classes") == {"box": 1} else values
    expected = np.array(written)[blobs.case((24, 30), [0, 0], len(values) - 1)[1]]
    assert np.array_equal(pixels(tmp_path / "found" / "child0_0.png"), expected)


@pytest.mark.slow
def test_faulty_masks_are_named(pictures, tmp_path):
    masks = tmp_path / "north" / "masks"
    (masks / "child0_0.png").unlink()
    Image.new("L", (5, 5)).save(masks / "child0_1.png")
    warnings = "\n".join(potluck.run(pictures, out=tmp_path / "run").summary["warnings"])
    assert re.search(r"have no mask: \S*child0_0.png", warnings)
    assert re.search(r"child0_1.png .* the shape 5 x 5, but its image has 24 x 30", warnings)

    Image.new("L", (30, 24), 7).save(masks / "child1_0.png")
    unknown = r"child1_0.png .* has values that are no class: 7"
    with pytest.raises(InputError, match=unknown):
        potluck.run(pictures, task={"classes": {"box": 255}}, out=tmp_path / "stated")
    with pytest.raises(InputError, match=unknown):
        potluck.evaluate(tmp_path / "run", tmp_path / "north")
    blobs.write_volumes(tmp_path / "volumes", 1)
    with pytest.raises(InputError, match=r"scan0.nii.gz .* is a volume, but the model takes flat"):
        potluck.predict(tmp_path / "run", tmp_path / "volumes", out=tmp_path / "found")
    assert not (tmp_path / "found").exists()


@pytest.mark.slow
def test_a_table_of_paths_keeps_a_patient_s_scans_together(cli, tmp_path):
    lines = ["patient_id,scan,outline"]
    for patient in range(6):
        blobs.write_pictures(tmp_path / f"p{patient}", 2, patient)
        own = (f"p{patient}/images/child0_{n}.png" for n in range(2))
        lines += [f"P{patient},{path},{path.replace('images', 'masks')}" for path in own]
    Path("scans.csv").write_text("\n".join(lines))
    Path("net.py").write_text(blobs.THRESHOLDS)
    settings = ["data.group=patient_id", "model.name=net.py:Net", "rounds=1", "local.steps=1"]
    made = cli("init", "scans.csv", *(word for one in settings for word in ("--set", one)))
    task = tomllib.loads(Path("recipe.toml").read_text())["task"]
    assert task == {"kind": "segmentation", "image": "scan", "mask": "outline"}, made.err
    evaluated = potluck.run("recipe.toml", out="run").summary["evaluated"]
    assert (evaluated["rows"], evaluated["people"]) == (2, 1)
    printed = cli("predict", "run", "scans.csv", "--out", "found", "--keep", "patient_id", "--json")
    cases = json.loads(printed.out)
    assert (cases[2]["patient_id"], cases[2]["file"]) == ("P1", "p1/images/child0_0.png")
    assert len(list(Path("found").rglob("*.png"))) == 12


@pytest.mark.slow
def test_a_unet_repeats_exactly_after_a_resume_in_workers_and_under_secure_sums(pictures, tmp_path):
    local = {"steps": 2, "lr": 0.01, "schedule": "constant"}
    tables = overlay(pictures, {"rounds": 2, "model": blobs.TINY_UNET, "local": local})
    plain = potluck.run(tables, out=tmp_path / "plain", workers=1)
    potluck.run(tables, rounds=1, out=tmp_path / "resumed", workers=1)
    potluck.run(tables, out=tmp_path / "resumed", workers=2)
    assert runs.model_bytes(tmp_path / "resumed") == runs.model_bytes(tmp_path / "plain")
    secure = potluck.run(tables, aggregation={"secure": True}, out=tmp_path / "secure")
    assert secure.metrics == pytest.approx(plain.metrics, abs=0.01)

    warm = overlay(pictures, {"local": {"lr": 1e-9}}) | {"model": {"init": "plain"}}
    del warm["task"]["patch_size"]
    started = potluck.run(warm, out=tmp_path / "warm")
    assert started.metrics == pytest.approx(plain.metrics, abs=1e-3)
    with pytest.raises(InputError, match=r"another task\.patch_size"):
        potluck.run(warm, task={"patch_size": 8}, out=tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        *({"strategy": {"name": name}} for name in ("scaffold", "ditto", "diloco", "pgfed")),
        {"privacy": {"epsilon": 8, "clip": 1}},
        {"evaluate": {"unseen": "south"}, "data": {"train_on_validation": True}},
        {"evaluate": {"folds": 2}},
        {"contributions": {"validator": "north"}},
        {"personal": {"finetune": {"epochs": 1}}, "compression": {"method": "int8"}},
    ],
    ids=str,
)
def test_it_goes_with_other_features(pictures, tmp_path, changes):
    tables = overlay(pictures, {"model": blobs.TINY_UNET, "local": {"lr": 0.01}} | changes)
    metrics = potluck.run(tables, out=tmp_path / "run").metrics
    assert metrics["loss"] != runs.records(tmp_path / "run", round=0, metric="loss")[0]["value"]
    assert 0 <= metrics["iou"] <= metrics["dice"] <= 1


@pytest.mark.slow
def test_an_own_metric_gets_each_case_s_masks(pictures, tmp_path):
    def wrong(truths, predictions):
        return [
            (truth != found).sum() + truth.size
            for truth, found in zip(truths, predictions, strict=True)
        ]

    result = potluck.run(pictures, evaluate={"metrics": [wrong]}, out=tmp_path / "run")
    assert result.metrics["wrong"] == (24 * 30 + 30 * 21) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"name": "resnet18"}}, "does not segment"),
        ({"model": {"name": "flat.py:Net"}}, r"returned shape \[3, 256\].*\[batch, 2, 16, 16\]"),
        ({"model": {"head": []}}, "no model.head"),
    ],
)
def test_a_network_that_cannot_segment_is_refused(pictures, tmp_path, changes, message):
    (tmp_path / "flat.py").write_text("from torch.nn import Flatten\n\nNet = Flatten\n")
    with pytest.raises(InputError, match=message):
        potluck.run(overlay(pictures, changes), out=tmp_path / "run")
