"""Read a folder of images, with a subfolder for each class, or flat and without labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from potluck.core.errors import InputError, abbreviate
from potluck.core.run_warnings import warn
from potluck.data.imaging.paths import image_cells
from potluck.data.readers import image_files
from potluck.data.readers.image_files import FoundImage
from potluck.data.readers.source import ResolvedSource
from potluck.data.rows import Rows

_LABEL_FROM_TOP_FOLDER = "data.name_pattern = '^(?P<label>[^/]+)'"


def read(source: ResolvedSource) -> Rows:
    if not source.path.is_dir():  # one image, to predict for
        return source.to_rows(pa.table({"image": image_cells([source.path])}))
    folders = [path.name for path in image_files.visible_entries(source.path) if path.is_dir()]
    has_label_pattern = "(?P<label>" in (source.settings.name_pattern or "")
    if image_files.are_split_names(folders) and not has_label_pattern:
        raise _splits_error(source, folders, "are splits, not classes")
    images = image_files.require_images(source.path, source)
    columns = {"image": image_cells(image.path for image in images)}
    places = [_folders_around(image.path, source.path) for image in images]
    if not has_label_pattern and any(places) and not _are_patients(places, images, source):
        _check_classes(places, source)
        columns["label"] = pa.array([place[0] if place else None for place in places])
    columns |= image_files.describing_columns(images, source.path, source)
    return source.to_rows(pa.table(columns))


def read_column_names(source: ResolvedSource) -> list[str]:
    return list(read(source).table.column_names)


def _folders_around(image: Path, root: Path) -> tuple[str, ...]:
    """Name the folders from `root` down to an image. A series' own folder is not among them."""
    return image.parts[len(root.parts) : -1]


def _are_patients(
    places: Sequence[tuple[str, ...]], images: Sequence[FoundImage], source: ResolvedSource
) -> bool:
    """Return whether each top folder is one DICOM patient's, and warn if so.

    Such a folder is often named after its patient, and a label's name would leave the site.
    """
    pairs = {(place[:1], image.patient_id) for place, image in zip(places, images, strict=True)}
    folders, patients = (set(own) for own in zip(*pairs, strict=True))
    are_patients = all(patients) and len(folders) == len(patients) == len(pairs) > 1
    if are_patients:
        warn(
            f"Each folder in {source.origin} holds one patient, so its name is no label. If the "
            f"folders are classes after all, set {_LABEL_FROM_TOP_FOLDER}.",
            redacted="Each of its folders holds one patient, so their names are no labels.",
        )
    return are_patients


def _check_classes(places: Sequence[tuple[str, ...]], source: ResolvedSource) -> None:
    """Refuse top folders that repeat each other's subfolders, since those are then the classes."""
    subfolders: dict[str, set[str]] = defaultdict(set)
    for place in places:
        if len(place) > 1:
            subfolders[place[0]].add(place[1])
    uses = Counter(name for own in subfolders.values() for name in own)
    repeated = sorted(name for name, count in uses.items() if count > 1)
    if len(repeated) > 1 and 2 * len(repeated) >= len(uses):
        evidence = f"repeat the same subfolders ({abbreviate(repeated, 6)})"
        raise _splits_error(
            source, list(subfolders), f"{evidence}, so they are splits, not classes"
        )
    if len({place[:1] for place in places}) == 1 and len(uses) > 1:
        warn(
            f"All images of {source.origin} get the label {places[0][0]!r}, from its only folder. "
            f"If the classes are the folders in that one ({abbreviate(sorted(uses), 6)}), name "
            f'"{Path(source.origin, places[0][0])}" as the source.',
            redacted="All of its images lie in one folder, so they get one label.",
        )


def _splits_error(source: ResolvedSource, folders: Sequence[str], finding: str) -> InputError:
    return InputError(
        f"The folders in {source.origin} ({abbreviate(folders)}) {finding}. "
        f'Name one as the source, as in "{Path(source.origin, folders[-1])}". '
        f"If they are the classes after all, set {_LABEL_FROM_TOP_FOLDER}."
    )
