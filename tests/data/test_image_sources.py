"""Folders of images beside masks, tables of paths, and masks as people save them."""

import json

import nibabel
import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.scans import read, save_dicom, save_nifti, save_picture, save_series

from potluck.core.errors import CellError, InputError
from potluck.data.imaging.cells import ImageColumn
from potluck.data.imaging.faults import find_faults
from potluck.data.imaging.paths import with_image_paths
from potluck.data.imaging.pictures import COLOUR_FLAG
from potluck.data.readers.mask_folders import class_names

PICTURE = np.random.default_rng(0).integers(256, size=(40, 48), dtype=np.uint8)
DISC = (np.hypot(*np.mgrid[-20:20, -24:24]) < 13).astype(np.uint8)
VOLUME = np.arange(60, dtype=np.int16).reshape(5, 4, 3)


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def names_in(rows, column):
    return [cell and cell["path"].rpartition("/")[2] for cell in rows.column(column).to_pylist()]


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("1.jpg 10.jpg 2.jpg", "1.png 10.png 2.png"),
        ("a_1.jpg a_10.jpg", "A-1_mask.PNG A-10_mask.PNG"),
        ("Image_01L.jpg", "Image_01L_1stHO.png"),
        ("21_training.tif 22_training.tif", "21_manual1.gif 22_manual1.gif"),
        ("volume-1.nii volume-2.nii", "segmentation-1.nii.gz segmentation-2.nii.gz"),
        ("a.png b.png", "a_ann.png b_bob.png"),
    ],
)
def test_masks_are_paired_by_name(tmp_path, images, masks):
    touch(tmp_path / "Images", images)
    touch(tmp_path / "masks", masks)
    rows = read(tmp_path)
    assert (names_in(rows, "image"), names_in(rows, "mask")) == (images.split(), masks.split())


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        ("a_1.png", "a_2.png", "No image .* has a mask of its name"),
        ("a.png b.png", "a_1st.png a_2nd.png b_1st.png", "several masks: a_1st.png, a_2nd.png"),
        ("a.jpg a.png", "a.png", "fits both a.jpg and a.png"),
        ("train/a.png val/b.png", "train/a.png val/b.png", "more than one split"),
    ],
)
def test_doubtful_pairs_are_refused(tmp_path, images, masks, message):
    touch(tmp_path / "images", images)
    touch(tmp_path / "labels", masks)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_the_decathlons_and_nnunets_layouts(tmp_path):
    for name, factor in (("Tr/a_0000", 1), ("Tr/a_0001", 2), ("Ts/b_0000", 1)):
        save_nifti(tmp_path / f"images{name}.nii.gz", VOLUME * factor)
    save_nifti(tmp_path / "labelsTr" / "a.nii.gz", VOLUME % 2)
    touch(tmp_path, "imagesTr/._a_0000.nii.gz")
    rows = read(tmp_path)
    first, second = ImageColumn(rows, "image").read(0).pixels
    assert names_in(rows, "mask") == ["a.nii.gz"]
    np.testing.assert_array_equal(second, 2 * first)
    assert read(f"{tmp_path}#test").table.column_names == ["image"]
    for labels in ({"0": "background", "1": "liver"}, {"background": 0, "liver": 1}):
        (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
        assert class_names(rows) == {0: "background", 1: "liver"}


def mask_of(folder, mask, name="a.png", **options):
    save_picture(folder / "images" / "a.png", PICTURE)
    save_picture(folder / "masks" / name, mask, **options)
    rows = read(folder)
    return ImageColumn(rows, "mask").read_mask(0, ImageColumn(rows, "image").read(0))


@pytest.mark.parametrize(
    ("mask", "name", "value"),
    [
        (DISC * 255, "a.png", 255),
        (DISC.astype(bool), "a.png", 1),
        (DISC * 255, "a.jpg", 255),
        (np.dstack([DISC * 255] * 3), "a.jpg", 255),
        (np.dstack([DISC * 2] * 3), "a.png", 2),
        (np.dstack([0 * DISC, 0 * DISC, 255 * DISC]), "a.png", COLOUR_FLAG | 255),
        (np.dstack([0 * DISC] * 3 + [255 * DISC]), "a.png", 255),
        (np.dstack([0 * DISC, 0 * DISC, 255 * DISC, 90 * DISC]), "a.png", COLOUR_FLAG | 255),
        (DISC.astype(np.uint16) * 300, "a.png", 300),
        (DISC.astype(np.float32), "a.tif", 1),
    ],
)
def test_a_mask_reads_as_it_looks(tmp_path, mask, name, value):
    np.testing.assert_array_equal(mask_of(tmp_path, mask, name), DISC.astype(int) * value)


def test_palettes_give_indices_and_smooth_edges_are_rounded(tmp_path):
    palette = Image.frombytes("P", (48, 40), (DISC * 2).tobytes())
    palette.putpalette([0, 0, 0, 9, 9, 9, 200, 0, 0])
    np.testing.assert_array_equal(mask_of(tmp_path, palette), DISC * 2)
    large = Image.new("L", (480, 400))
    ImageDraw.Draw(large).ellipse((100, 80, 370, 330), 255)
    smooth = np.asarray(large.resize((48, 40), Image.Resampling.BOX))
    np.testing.assert_array_equal(mask_of(tmp_path, smooth), 255 * (smooth >= 128))
    classes = np.repeat(np.linspace(0, 255, 12).astype(np.uint8), 4) * np.ones((40, 1), np.uint8)
    np.testing.assert_array_equal(mask_of(tmp_path, classes), classes)


@pytest.mark.parametrize(
    ("mask", "name", "message"),
    [
        (DISC.T, "a.png", "shape 48 x 40, but its image has 40 x 48"),
        (DISC * 128, "a.jpg", "JPEG that is not black and white"),
        (DISC * 2, "a.jpg", "JPEG that is not black and white"),
        (DISC.astype(np.float32) / 2, "a.tif", "not whole numbers"),
    ],
)
def test_an_unusable_mask_is_explained(tmp_path, mask, name, message):
    with pytest.raises(InputError, match=f"Cannot read the mask .*{name}.*{message}"):
        mask_of(tmp_path, mask, name)


def test_a_volumes_mask_is_placed_by_its_header_or_else_by_its_array(tmp_path):
    affine = np.array([[0, 2, 0, 30], [-1, 0, 0, 40], [0, 0, 3, 50], [0, 0, 0, 1.0]])
    save_nifti(tmp_path / "images" / "a.nii", VOLUME, affine)
    turned = nibabel.as_closest_canonical(nibabel.Nifti1Image(VOLUME, affine))
    for values, own_affine in ((turned.get_fdata(), turned.affine), (VOLUME, np.eye(4))):
        save_nifti(tmp_path / "masks" / "a.nii", values, own_affine)
        scan = ImageColumn(rows := read(tmp_path), "image").read(0)
        np.testing.assert_array_equal(ImageColumn(rows, "mask").read_mask(0, scan), scan.pixels[0])
    save_nifti(tmp_path / "masks" / "a.nii", VOLUME, affine + 6 * np.eye(4, k=3))
    assert "up to 3.0 voxels away" in find_faults(rows, "image", "mask").bad_masks[0]


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_a_grey_palette_gives_its_greys_in_whatever_order_it_lists_them(tmp_path, name):
    mask = Image.frombytes("P", (48, 40), (1 - DISC).tobytes())
    mask.putpalette([255, 255, 255, 0, 0, 0])
    np.testing.assert_array_equal(mask_of(tmp_path, mask, name), DISC * 255)


SQUARE = np.arange(16, dtype=np.uint8).reshape(4, 4)


def lies_on_its_image(folder):
    """Return whether a mask that was saved from its image's own values is read as that image."""
    scan = ImageColumn(rows := read(folder), "image").read(0)
    return np.array_equal(ImageColumn(rows, "mask").read_mask(0, scan), scan.pixels[0])


@pytest.mark.parametrize("plane", [(1, 0, 0, 0, 1, 0), (1, 0, 0, 0, 0, -1), (0, 1, 0, 0, 0, -1)])
def test_a_flat_nifti_mask_lies_on_a_dicom_slice_in_any_plane(tmp_path, plane):
    save_dicom(tmp_path / "images" / "a.dcm", SQUARE, bits=8, ImageOrientationPatient=list(plane))
    lps = np.eye(4)
    lps[:3, :3] = np.transpose([plane[:3], plane[3:], np.cross(plane[:3], plane[3:])])
    ras = np.diag([-1, -1, 1, 1]) @ lps
    for values, affine in (
        (SQUARE.T, ras),
        (SQUARE.T[:, ::-1], ras * [1, -1, 1, 1]),
        (SQUARE, None),
    ):
        save_nifti(tmp_path / "masks" / "a.nii", values[..., None], affine)
        assert lies_on_its_image(tmp_path)
    save_nifti(tmp_path / "masks" / "a.nii", SQUARE.T[None], ras)
    assert "another plane" in find_faults(read(tmp_path), "image", "mask").bad_masks[0]


@pytest.mark.parametrize("values", [SQUARE, SQUARE[:3]])
def test_a_picture_and_a_flat_nifti_file_lie_on_each_other(tmp_path, values):
    as_itk_saves = np.diag([-1.0, -1, 1, 1])
    save_picture(tmp_path / "a" / "images" / "a.png", values)
    for stored, affine in ((values, None), (values.T, as_itk_saves)):
        save_nifti(tmp_path / "a" / "masks" / "a.nii", stored, affine)
        assert lies_on_its_image(tmp_path / "a")
    save_picture(tmp_path / "b" / "masks" / "a.png", values)
    save_nifti(tmp_path / "b" / "images" / "a.nii", values)
    assert lies_on_its_image(tmp_path / "b")
    save_nifti(tmp_path / "b" / "images" / "a.nii", values, np.diag([0.5, 0.5, 1, 1]))
    assert "no orientation" in find_faults(read(tmp_path / "b"), "image", "mask").bad_masks[0]


def test_each_kind_of_fault_names_its_file(tmp_path, caplog):
    for name in ("good", "lonely", "small"):
        save_picture(tmp_path / "images" / f"{name}.png", PICTURE)
    save_picture(tmp_path / "images" / "flat.jpg", 0 * PICTURE)
    save_picture(tmp_path / "images" / "nan.tif", np.full(DISC.shape, np.nan, np.float32))
    pages = {"save_all": True, "append_images": [Image.fromarray(PICTURE)]}
    save_picture(tmp_path / "images" / "stack.tif", PICTURE, **pages)
    touch(tmp_path, "images/empty.png")
    for name in ("good", "flat", "nan", "stack", "empty", "orphan"):
        save_picture(tmp_path / "masks" / f"{name}.png", DISC)
    save_picture(tmp_path / "masks" / "small.png", DISC[1:])
    faults = vars(find_faults(read(tmp_path), "image", "mask"))
    assert {
        kind: [text.partition(" (row")[0].rpartition("/")[2] for text in found.values()]
        for kind, found in faults.items()
    } == {
        "unreadable": ["empty.png"],
        "flat": ["flat.jpg", "nan.tif"],
        "with_pages": ["stack.tif"],
        "without_mask": ["lonely.png"],
        "bad_masks": ["small.png"],
    }
    assert "have no image: orphan.png" in caplog.text


def test_flat_arrays_are_found(tmp_path):
    images = np.zeros((4, 5, 5), np.float32)
    images[0, 0, 0], images[1, 2, 2], images[2, 2, 2] = 1, 1, np.nan
    np.save(tmp_path / "a.npy", images)
    assert list(find_faults(read(tmp_path / "a.npy"), "image").flat) == [2, 3]


@pytest.mark.parametrize(
    "files",
    [
        "seg_train/a.png seg_test/b.png seg_pred/c.png",
        "Train2017/a.png Val2017/b.png",
        "lernen/cat/a.png lernen/dog/b.png prüfen/cat/c.png prüfen/dog/d.png",
    ],
)
def test_split_folders_are_no_classes(tmp_path, files):
    touch(tmp_path, files)
    with pytest.raises(InputError, match="splits, not classes"):
        read(tmp_path)
    labels = read(tmp_path, name_pattern="^(?P<label>[^/]+)").column("label").to_pylist()
    assert labels == sorted(name.partition("/")[0] for name in files.split())


@pytest.mark.parametrize(
    "files",
    [
        "bus/a.png train/b.png",
        "test_negative/a.png test_positive/b.png",
        "ill/p1/a.png ill/p2/a.png well/p3/a.png well/p4/a.png",
    ],
)
def test_classes_that_resemble_splits_are_classes(tmp_path, files):
    touch(tmp_path, files)
    labels = [name.partition("/")[0] for name in files.split()]
    assert read(tmp_path).column("label").to_pylist() == labels


def test_a_patients_folder_is_no_label(tmp_path):
    for name in ("Doe^Jane", "Roe^Rick"):
        save_series(tmp_path / name / "CT", VOLUME.astype(np.uint16), PatientID=name[0])
    assert read(tmp_path).table.column_names == ["image", "patient_id"]


def test_file_names_become_columns(tmp_path):
    touch(tmp_path, "07L_63.png 07R_63.png 08L_9.png")
    rows = read(tmp_path, name_pattern=r"(?P<child>\d+)._(?P<age>\d+)")
    assert rows.column("age").to_pylist() == [63, 63, 9]
    assert len(set(rows.column("child").to_pylist())) == 2
    with pytest.raises(InputError, match=r"does not match 1 of the 3 images .*07R_63\.png"):
        read(tmp_path, name_pattern=r"(?P<child>\d+)L")


def test_a_tables_paths_start_at_its_folder_and_stay_in_it(tmp_path):
    def paths(cell, **settings):
        (tmp_path / "site" / "a.csv").write_text(f"scan,label\n{cell},1\n")
        return with_image_paths(read(tmp_path / "site" / "a.csv", **settings), ["Scan"])

    inside = save_picture(tmp_path / "site" / "in" / "a.png", PICTURE)
    outside = save_picture(tmp_path / "other" / "b.png", PICTURE)
    (tmp_path / "site" / "link.png").symlink_to(outside)
    for rows in (
        *map(paths, ("in/a.png", r".\in\a.png", inside)),
        paths("b.png", image_folder="../other"),
    ):
        np.testing.assert_array_equal(ImageColumn(rows, "scan").read(0).pixels[0], PICTURE)
    for cell in ("../other/b.png", outside, "link.png"):
        with pytest.raises(CellError, match=r"leads outside .*site in row 2 of") as refusal:
            paths(cell)
        assert ".png" not in refusal.value.redacted
