"""DICOM, NIfTI and deep pictures give their real values, in one orientation."""

import struct
import warnings
import zlib
from itertools import permutations, product
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.pixels import apply_color_lut, apply_modality_lut
from support.scans import read, save_dicom, save_nifti, save_series, scan_of

from potluck.core.errors import InputError
from potluck.data.fingerprints import rows_fingerprint
from potluck.data.imaging.cells import ImageColumn, read_file

VOLUME = np.random.default_rng(0).integers(4096, size=(5, 4, 3), dtype=np.uint16)
PYDICOM_FILES = Path(pydicom.__file__).parent / "data" / "test_files"
NIBABEL_FILES = Path(nibabel.__file__).parent / "tests" / "data"


def pydicoms_values(path):
    """Return [frames, rows, columns, channels] by pydicom alone, or None if it cannot decode it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(path)
            values = dataset.pixel_array
    except Exception:
        return None
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(values, dataset)[None] // 256
    values = apply_modality_lut(values, dataset)
    return values.reshape(-1, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pydicoms_own_files_give_pydicoms_values():
    compared = 0
    for path in sorted(PYDICOM_FILES.glob("*.dcm")):
        if (expected := pydicoms_values(path)) is None:
            with pytest.raises(InputError, match=f"Cannot read the image .*{path.name[:6]}"):
                scan_of(path)
            continue
        pixels = np.moveaxis(scan_of(path).pixels, 0, -1)
        np.testing.assert_array_equal(pixels.reshape(expected.shape), expected, err_msg=path.name)
        compared += 1
    assert compared >= 45


def test_pydicoms_own_archive_is_sorted_into_series():
    rows = read(PYDICOM_FILES / "dicomdirtests" / "98892001" / "CT5N")
    files = map(pydicom.dcmread, (PYDICOM_FILES / "dicomdirtests/98892001/CT5N").iterdir())
    upwards = sorted(files, key=lambda dataset: dataset.ImagePositionPatient[2])
    expected = [apply_modality_lut(dataset.pixel_array, dataset) for dataset in upwards]
    assert len(rows) == 1
    np.testing.assert_array_equal(ImageColumn(rows, "image").read(0).pixels[0], expected)


def test_nibabels_own_files_give_nibabels_values():
    paths = [path for path in NIBABEL_FILES.glob("*.nii*") if "dconn" not in path.name]
    assert len(paths) >= 7
    for path in paths:
        ras = nibabel.as_closest_canonical(nibabel.load(path))
        expected = ras.get_fdata().reshape(*ras.shape[:3], -1)[::-1, ::-1].T
        scan = scan_of(path)
        np.testing.assert_array_equal(scan.pixels, expected, err_msg=path.name)
        assert scan.spacing == pytest.approx(ras.header.get_zooms()[2::-1], abs=1e-4)
    with pytest.raises(InputError, match="holds no volume"):
        scan_of(NIBABEL_FILES / "row_major.dconn.nii")


def test_a_volume_reads_alike_in_all_48_orientations_and_its_mask_overlays_it(tmp_path):
    original = nibabel.Nifti1Image(VOLUME, np.diag([-0.8, -0.5, 2.5, 1]))
    for axes, flips in product(permutations(range(3)), product((1, -1), repeat=3)):
        turned = original.as_reoriented(np.array([axes, flips]).T)
        turned.to_filename(tmp_path / "a.nii")
        scan = read_file(tmp_path / "a.nii")
        np.testing.assert_array_equal(scan.pixels[0], VOLUME.T)
        assert scan.spacing == pytest.approx((2.5, 0.5, 0.8))
        mask = nibabel.load(scan.save_mask(scan.pixels[0] % 3, tmp_path / "mask"))
        np.testing.assert_array_equal(mask.get_fdata(), turned.get_fdata() % 3)
        np.testing.assert_allclose(mask.affine, turned.affine)


def test_a_mask_of_a_scaled_file_holds_plain_classes(tmp_path):
    scan = scan_of(NIBABEL_FILES / "functional.nii")
    saved = nibabel.load(scan.save_mask(np.full(scan.size, 2), tmp_path / "a.b"))
    assert (saved.shape, np.unique(saved.get_fdata()).tolist()) == ((17, 21, 3), [2])
    assert Path(saved.get_filename()).name == "a.b.nii"


@pytest.mark.parametrize("step", [2.5, -2.5])
def test_a_series_is_rescaled_and_ordered_by_position(tmp_path, step):
    scan = scan_of(save_series(tmp_path, VOLUME, step=step, RescaleSlope=2))
    np.testing.assert_array_equal(scan.pixels[0], 2.0 * VOLUME[:: int(np.sign(step))] - 1024)
    assert scan.spacing == (2.5, 0.5, 0.8)


def test_a_sagittal_series_takes_a_nifti_mask_and_gives_a_dicom_one(tmp_path):
    # Slices go to the patient's right, rows go down, and columns go to the back.
    folder = save_series(tmp_path / "images" / "a", VOLUME, directions=(0, 1, 0, 0, 0, -1))
    ras = np.array([[2.5, 0, 0, -7], [0, 0, -0.8, -8], [0, -0.5, 0, 9], [0, 0, 0, 1]])
    save_nifti(tmp_path / "masks" / "a.nii.gz", VOLUME % 3, ras)
    rows = read(tmp_path)
    scan = ImageColumn(rows, "image").read(0)
    mask = ImageColumn(rows, "mask").read_mask(0, scan)
    assert (scan.size, scan.spacing) == ((4, 3, 5), (0.5, 0.8, 2.5))
    np.testing.assert_array_equal(mask, (scan.pixels[0] + 1024) % 3)

    saved = scan.save_mask(mask, tmp_path / "out")
    originals, masks = (
        {tuple(d.ImagePositionPatient): d for d in map(pydicom.dcmread, own.iterdir())}
        for own in (folder, saved)
    )
    assert masks.keys() == originals.keys()
    for position, dataset in masks.items():
        original = originals[position]
        values = apply_modality_lut(dataset.pixel_array, dataset)
        np.testing.assert_array_equal(values, original.pixel_array % 3)
        assert dataset.SeriesInstanceUID != original.SeriesInstanceUID
        assert dataset.SOPInstanceUID != original.SOPInstanceUID


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name",
    ["MR_small_bigendian", "MR_small_RLE", "examples_palette", "SC_rgb_rle_2frame", "image_dfl"],
)
def test_a_mask_is_saved_for_any_kind_of_dicom_file(tmp_path, name):
    scan = scan_of(PYDICOM_FILES / f"{name}.dcm")
    mask = np.random.default_rng(0).integers(3, size=scan.size)
    saved = pydicom.dcmread(scan.save_mask(mask, tmp_path / "a"))
    np.testing.assert_array_equal(saved.pixel_array, mask)


def test_an_enhanced_file_has_a_position_and_a_rescaling_for_each_frame(tmp_path):
    def item(**fields):
        dataset = pydicom.Dataset()
        dataset.update(fields)
        return dataset

    heights = [4, 0, 2, 8, 6]
    shared = item(
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.8])],
        PlaneOrientationSequence=[item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
    )
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, height])],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=height)],
        )
        for height in heights
    ]
    groups = {
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": frames,
    }
    scan = scan_of(save_dicom(tmp_path / "a.dcm", VOLUME, **groups))
    expected = (VOLUME + np.array(heights)[:, None, None])[np.argsort(heights)]
    np.testing.assert_array_equal(scan.pixels[0], expected)
    assert scan.spacing == (2, 0.5, 0.8)
    mask = (expected % 3).astype(int)
    np.testing.assert_array_equal(scan_of(scan.save_mask(mask, tmp_path / "b")).pixels[0], mask)


def test_inverted_greys_are_turned_back(tmp_path):
    inverted = save_dicom(tmp_path / "a.dcm", 4095 - VOLUME[0], "MONOCHROME1")
    np.testing.assert_array_equal(scan_of(inverted).pixels[0], VOLUME[0])


def test_faulty_series_are_explained(tmp_path):
    gap = save_series(tmp_path / "gap", VOLUME, skip=[2])
    with pytest.raises(InputError, match=r"slice is missing: .* 11\.5 and 16\.5 mm are 5 mm apart"):
        scan_of(gap)
    assert len(read(gap, dicom_series=False)) == 4
    twice = save_series(tmp_path / "twice", VOLUME)
    (twice / "copy.dcm").write_bytes((twice / "IM0").read_bytes())
    with pytest.raises(InputError, match="holds a file twice"):
        scan_of(twice)


def test_a_folder_may_hold_several_series_and_a_report(tmp_path):
    save_series(tmp_path, VOLUME, prefix="A", PatientID="one")
    save_series(tmp_path, VOLUME[:3], prefix="B", PatientID="two")
    (tmp_path / "report.dcm").write_bytes((PYDICOM_FILES / "test-SR.dcm").read_bytes())
    rows = read(tmp_path)
    assert rows.column("patient_id").to_pylist() == ["one", "two"]
    assert [facts.size for facts in ImageColumn(rows, "image").facts()] == [(5, 4, 3), (3, 4, 3)]


def test_a_fingerprint_sees_one_changed_voxel_but_not_a_moved_folder(tmp_path):
    save_series(tmp_path / "a" / "series", VOLUME)
    volume = save_nifti(tmp_path / "a" / "b.nii", VOLUME)
    seen = {rows_fingerprint(read(tmp_path / "a"))}
    for path in (volume, tmp_path / "a" / "series" / "IM1"):
        path.write_bytes(path.read_bytes()[:-2] + b"\1\1")
        seen.add(latest := rows_fingerprint(read(tmp_path / "a")))
    assert len(seen) == 3
    assert rows_fingerprint(read((tmp_path / "a").rename(tmp_path / "moved"))) == latest


def test_twelve_bit_colours_keep_their_low_bytes(tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in VOLUME)
    header = struct.pack(">IIBBBBB", 4, 5, 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    np.testing.assert_array_equal(scan_of(tmp_path / "a.png").pixels, VOLUME.transpose(2, 0, 1))
