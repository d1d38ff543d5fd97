"""Images with more than 8 bits keep their content, by one rule for all sites."""

import json

import numpy as np
import pytest
from support.scans import read, save_nifti, save_picture, spots
from tasks.harness import CPU, Fed, agree, everything, objective, rows, tensors

import potluck
from potluck.core.errors import InputError
from potluck.models.settings import ModelSettings
from potluck.tasks.classification import Classification

VALUES, LABELS = spots(20)
TASK = Classification()


def folder_of(path, values, suffix="tif"):
    for number, (image, label) in enumerate(zip(values, LABELS, strict=True)):
        save = save_nifti if suffix == "nii" else save_picture
        save(path / f"c{label}" / f"{number:02}.{suffix}", image)
    return read(path)


def seen(made, data):
    """Return what the network gets, in the order of `VALUES`."""
    order = np.argsort(np.argsort(LABELS, kind="stable"))
    return everything(made.encode(data)).inputs[order, 0].numpy()


def with_first(values, value):
    changed = values.astype(np.float32)
    changed[0, 0, 0] = value
    return changed


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        ((300 + 2700 * VALUES).astype(np.float32), "tif"),
        ((800 * VALUES - 1000).astype(np.int32), "tif"),
        ((4095 * VALUES).astype(np.uint16), "png"),
        ((30000 + 900 * VALUES).astype(np.uint16), "png"),
        ((1e-6 * VALUES).astype(np.float32), "tif"),
        (with_first(VALUES, np.nan), "tif"),
        (with_first(VALUES, 1.02), "tif"),
        (with_first(VALUES, np.inf), "tif"),
    ],
)
def test_deep_files_keep_their_content(tmp_path, values, suffix):
    data = folder_of(tmp_path, values, suffix)
    inputs = seen(objective(TASK, a=data), data)
    assert np.isfinite(inputs).all()
    assert np.corrcoef(inputs.ravel()[1:], VALUES.ravel()[1:])[0, 1] > 0.9999
    assert np.ptp(inputs.ravel()[1:]) > 0.8


def test_deep_arrays_keep_their_content():
    data = rows(image=tensors((2000 * VALUES - 1000).astype(np.int16)), label=LABELS)
    inputs = everything(objective(TASK, a=data).encode(data)).inputs[:, 0]
    np.testing.assert_allclose(inputs, VALUES, atol=0.002)


def test_one_value_looks_alike_at_all_sites_and_8_bit_pictures_stay(tmp_path):
    dark = folder_of(tmp_path / "a", (1000 * VALUES).astype(np.float32))
    bright = folder_of(tmp_path / "b", (2000 * VALUES).astype(np.float32))
    plain = folder_of(tmp_path / "c", (255 * VALUES).round().astype(np.uint8))
    made = objective(TASK, a=dark, b=bright, c=plain)
    np.testing.assert_allclose(2 * seen(made, dark), seen(made, bright), atol=1e-6)
    np.testing.assert_allclose(seen(made, plain), VALUES, atol=0.002)
    assert "from 0 (black) to 2000 (white)" in made.describe()["Values"]


def test_images_whose_ranges_differ_widely_are_scaled_one_by_one(tmp_path):
    gains = np.geomspace(100, 400_000, len(VALUES))[:, None, None]
    data = folder_of(tmp_path, (gains * VALUES).astype(np.float32))
    np.testing.assert_allclose(seen(objective(TASK, a=data), data), VALUES, atol=0.08)
    assert (
        agree(Classification(intensity="shared"), a=data)["inputs"]["intensity"]["rule"] == "shared"
    )


def test_a_stated_window_clips_and_warns_of_images_outside_it(tmp_path, caplog):
    data = folder_of(tmp_path, (2000 * VALUES - 1000).astype(np.float32))
    inputs = seen(objective(Classification(intensity=[-160, 240]), a=data), data)
    np.testing.assert_allclose(inputs, ((2000 * VALUES - 840) / 400).clip(0, 1), atol=1e-5)
    assert not caplog.text
    objective(Classification(intensity=[2000, 3000]), a=data).encode(data)
    assert "20 of 20 images lie outside the window from 2000 to 3000" in caplog.text
    with pytest.raises(ValueError, match="lowest, highest"):
        Classification(intensity=[240, -160])


def test_8_bit_images_need_no_further_step_and_deep_ones_then_warn(tmp_path, caplog):
    fed = Fed({"a": folder_of(tmp_path / "a", (255 * VALUES).astype(np.uint8), "png")})
    agreed = TASK.agree(fed)
    assert "intensity" not in agreed["inputs"]
    assert not any("ranges" in fields for fields in fed.sent)
    stored = (65535 * VALUES).astype(np.uint16)
    made = TASK.objective(agreed, ModelSettings(name="linear"), tmp_path)
    # Models from before there were intensities have this agreement too, and get these values.
    inputs = seen(made, folder_of(tmp_path / "b", stored, "png"))
    np.testing.assert_allclose(inputs, (stored / 257).round() / 255, atol=1e-6)
    assert "20 of 20 images have more than 8 bits" in caplog.text


def test_no_intensity_is_agreed_with_a_site_that_could_not_apply_it(tmp_path):
    class WithReleasedSite(Fed):
        def call(self, step, sites, *, send=None):
            outcome = super().call(step, sites, send=send)
            if step.__name__ == "survey":  # only the other site counts its depths
                outcome["images"]["depths"]["deep"] /= 2
            return outcome

        def warn(self, text):
            warnings.append(text)

    data, warnings = folder_of(tmp_path, (4095 * VALUES).astype(np.uint16), "png"), []
    assert "intensity" not in TASK.agree(WithReleasedSite({"a": data, "b": data}))["inputs"]
    assert "older Potluck" in warnings[0]


def test_a_volumes_slices_are_the_channels(tmp_path):
    volumes = np.stack([VALUES, VALUES / 2, VALUES / 4], axis=3).astype(np.float32)
    data = folder_of(tmp_path / "a", volumes, "nii")
    made = objective(TASK, "lenet", a=data)
    np.testing.assert_allclose(
        everything(made.encode(data)).inputs[0], volumes[0, ::-1, ::-1].T, atol=1e-6
    )
    assert made.describe()["Images"].startswith("3 slices, 12 high by 12 wide, grey")
    flat = folder_of(tmp_path / "b", VALUES.astype(np.float32))
    with pytest.raises(InputError, match="is flat, but the model takes volumes"):
        made.predict(made.build(), flat, CPU)
    with pytest.raises(InputError, match="20 volumes and 20 flat images"):
        agree(TASK, a=data, b=flat)


def test_a_table_of_paths_goes_from_init_to_predict(tmp_path, cli):
    lines = ["file,view,label"]
    for number, (image, label) in enumerate(zip(*spots(40), strict=True)):
        save_picture(tmp_path / "set" / f"{number}.tif", (900 * image - 1000).astype(np.float32))
        lines.append(f"{number}.tif,{'AP' if number % 3 else 'PA'},{label}")
    (tmp_path / "set" / "labels.csv").write_text("\n".join(lines))
    assert cli("init", "set/labels.csv", "--set", "model.name=linear").status == 0
    (recipe,) = tmp_path.glob("*.toml")
    assert 'image = "file"' in recipe.read_text()
    assert cli("run", recipe, "--out", "run", "--set", "local.lr=0.05").status == 0
    agreed = json.loads((tmp_path / "run/model/potluck.json").read_text())["agreed"]
    assert agreed["inputs"]["intensity"] == {"rule": "shared", "low": -1000, "high": -100}
    predicted = potluck.predict(tmp_path / "run", tmp_path / "set" / "labels.csv")
    assert list(map(str, predicted["prediction"].to_pylist())) == [line[-1] for line in lines[1:]]
    alone = potluck.predict(tmp_path / "run", tmp_path / "set" / "1.tif")
    assert alone["prediction"][0] == predicted["prediction"][1]

    scores = potluck.evaluate(tmp_path / "run", tmp_path / "set" / "labels.csv")
    assert scores["metrics"]["accuracy"] == 1

    table = potluck.read_table(tmp_path / "set" / "labels.csv")
    tables = {"rounds": 1, "task": {"kind": "classification", "image": "file"}}
    from_python = potluck.run(tables | {"data": {"path": table, "image_folder": "set"}})
    assert not from_python.summary.get("dropped_rows")
    unnamed = {"rounds": 1, "task": {"kind": "classification"}, "data": {"path": "set/labels.csv"}}
    assert "'file' holds paths of images" in str(potluck.run(unnamed).summary["warnings"])
