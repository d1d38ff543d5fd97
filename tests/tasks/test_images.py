"""How sites agree on the shape of their images, and how images become batches."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support.stripes import write_folder
from tasks.harness import CPU, everything, objective, rows, tensors

import potluck
from potluck.core.errors import InputError
from potluck.data.imaging import pictures
from potluck.data.readers.arrays import array_to_column
from potluck.tasks.classification import Classification

TASK = Classification()
PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 8, 3), dtype=np.uint8)
EXPECTED = PIXELS.transpose(0, 3, 1, 2) / 255


def file(image, kind="PNG", **options):
    saved = io.BytesIO()
    image.save(saved, kind, **options)
    return {"bytes": saved.getvalue(), "path": "cat.png"}


def site(column):
    return rows(image=column, label=np.arange(len(column)) % 2)


def inputs(column, task=TASK):
    data = site(column)
    return everything(objective(task, a=data).encode(data)).inputs


@pytest.mark.parametrize(
    "column",
    [
        tensors(PIXELS),
        tensors(PIXELS.transpose(0, 3, 1, 2)),
        tensors(PIXELS / 255),
        tensors(PIXELS.astype(np.float32)),
        tensors(PIXELS.astype(np.int64)),
        tensors(PIXELS.astype(np.uint16) * 257),
        tensors(np.concatenate([PIXELS[:1], PIXELS]))[1:],
        [file(Image.fromarray(image)) for image in PIXELS],
        [file(Image.fromarray(image))["bytes"] for image in PIXELS],
    ],
)
def test_every_form_gives_the_same_batch(column):
    batch = inputs(column)
    assert batch.dtype == torch.float32
    assert batch.is_contiguous()
    np.testing.assert_allclose(batch, EXPECTED, atol=1e-6)


def test_bytes_are_not_copied():
    data = site(tensors(PIXELS[..., 0]))
    encoded = objective(TASK, a=data).encode(data).inputs
    assert (encoded.dtype, encoded.shape) == (torch.uint8, (4, 1, 6, 8))
    assert encoded.data_ptr() == data.column("image").chunk(0).storage.values.buffers()[1].address


def test_sites_agree_on_colour_and_the_median_size():
    colour, grey = site(tensors(PIXELS)), site(tensors(np.full((2, 20, 20), 51, np.uint8)))
    files = site([file(Image.new("L", (3, 3), 51))])
    agreed = objective(TASK, "lenet", a=colour, b=grey, c=files)
    for data in (grey, files):
        batch = everything(agreed.encode(data)).inputs
        np.testing.assert_allclose(batch, np.full((len(data), 3, 6, 8), 0.2), atol=1e-6)
    assert len(agreed.predict(agreed.build(), grey, CPU)) == 2


def test_images_are_resized_to_the_stated_or_default_size():
    assert inputs(tensors(PIXELS), Classification(image_size=[4, 5])).shape == (4, 3, 4, 5)
    assert inputs([file(Image.new("L", (896, 448)))] * 2).shape == (2, 1, 112, 224)


def test_orientation_transparency_palettes_and_sixteen_bits():
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = file(Image.fromarray(np.rot90(PIXELS[0])), exif=exif)
    np.testing.assert_allclose(inputs([turned] * 2)[0], EXPECTED[0], atol=1e-6)
    plain = [
        Image.new("RGBA", (2, 2), (9, 9, 9, 0)),
        Image.new("RGB", (2, 2), (255, 0, 0)).convert("P"),
        Image.fromarray(np.full((2, 2), 51 * 257, np.uint16)),
    ]
    corners = inputs(list(map(file, plain)))[:, :, 0, 0]
    np.testing.assert_allclose(corners, [[1, 1, 1], [1, 0, 0], [0.2] * 3], atol=1e-6)


def test_a_folders_files_are_read_and_the_unreadable_ones_skipped(tmp_path):
    write_folder(tmp_path, 10)
    (tmp_path / "down" / "empty.png").touch()
    recipe = {"rounds": 5, "data": {"path": str(tmp_path)}, "task": {"kind": "classification"}}
    summary = potluck.run(recipe).summary
    assert (summary["dropped_rows"], summary["metrics"]["accuracy"]) == (1, 1)


def test_bad_images_are_named(monkeypatch):
    good = file(Image.fromarray(PIXELS[0]))
    for broken in (b"not an image", good["bytes"][:90], None):
        with pytest.raises(InputError, match=r"dog.png \(row 3 of a.csv\)"):
            inputs([good, {"bytes": broken, "path": "dog.png"}])
    with pytest.raises(InputError, match="no image in row 3"):
        inputs([good, None])
    for kind in (str, "datetime64[s]"):
        with pytest.raises(InputError, match=r"a\.csv hold .*, not pixels"):
            inputs(array_to_column(PIXELS.astype(kind)))
    monkeypatch.setattr(pictures, "MAX_PIXELS", 47)
    with pytest.raises(InputError, match="limit of 47 pixels"):
        inputs([good, good])


@pytest.mark.parametrize("keys", [{"features": ["image", "age"]}, {"categorical": "age"}])
def test_a_column_beside_the_images_is_not_named_in_vain(keys):
    data = rows(image=tensors(PIXELS), age=[1.5, 2, 3, 4], label=[0, 1, 0, 1])
    with pytest.raises(InputError, match="only input, so 'age' would not be used"):
        objective(Classification(**keys), a=data)
    assert objective(Classification(features="age"), a=data).inputs.shape == (1,)
    assert objective(Classification(features="Image"), a=data).inputs.shape == (3, 6, 8)
