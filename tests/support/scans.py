"""Write small pictures, NIfTI volumes and DICOM series, as scanners and people save them."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
from PIL import Image
from pydicom.uid import CTImageStorage, generate_uid

from potluck.data.imaging.cells import ImageColumn
from potluck.data.readers import ReadSettings, read_rows

AXIAL = (1, 0, 0, 0, 1, 0)


def save_picture(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def save_nifti(path, values, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine).to_filename(path)
    return path


def save_dicom(path, stored, colours="MONOCHROME2", bits=12, **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = CTImageStorage
    dataset.set_pixel_data(stored, colours, bits)
    dataset.update(fields)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_series(folder, stored, directions=AXIAL, step=2.5, skip=(), prefix="IM", **fields):
    """Save [slices, rows, columns] as a CT series, whose names and numbers are in no order.

    Rows are 0.5 mm apart and columns 0.8 mm, and a stored 0 is -1024 Hounsfield units.
    """
    normal = np.cross(directions[:3], directions[3:])
    fields = {
        "SeriesInstanceUID": generate_uid(),
        "PatientID": "P1",
        "PixelSpacing": [0.5, 0.8],
        "ImageOrientationPatient": list(directions),
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    } | fields
    for at, number in enumerate(np.random.default_rng(0).permutation(len(stored)).tolist()):
        if at not in skip:
            place = {"ImagePositionPatient": (normal * step * at + [7, 8, 9]).tolist()}
            save_dicom(
                folder / f"{prefix}{number}", stored[at], InstanceNumber=number, **place, **fields
            )
    return folder


def read(source, **settings):
    return read_rows(str(source), Path(), ReadSettings(**settings))


def scan_of(source):
    return ImageColumn(read(source), "image").read(0)


def spots(count, seed=0, side=12):
    """Return noisy images from 0 to 1 with a bright spot at the top or the bottom, and labels."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    values = 0.4 * rng.random((count, side, side))
    values[labels == 0, 1:4, 4:8] += 0.6
    values[labels == 1, -4:-1, 4:8] += 0.6
    return values, labels
